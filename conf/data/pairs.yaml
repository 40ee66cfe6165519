_target_: trainer.tasks.data.pairs.Pairs
path: ???  # CSV, TSV, JSON or Parquet: a file, a folder, a glob, or a Hugging Face data set
source_column: source  # a name, or a position from 1 in a table without a header
target_column: target
prefix: ""  # goes before each source, such as "summarize: " for T5
source_language: null  # for NLLB, M2M100 and mBART-50, such as eng_Latn, en or en_XX
target_language: null
tokenizer: ${oc.select:model.name_or_path,null}  # a Hugging Face name or folder
context: 512  # the most tokens in a source
target_context: 128  # the most tokens in a target
too_long: refuse  # or cut, skip
batch_size: 8
val_fraction: 0.1
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
split_seed: 0
encoding: null  # of files that are not Unicode, such as cp1252
separator: null  # null finds it in the header
quoted: null  # whether " encloses fields; null finds out
skip_broken: false
num_workers: null  # null is 2 on a GPU and 0 on a CPU
