_target_: trainer.tasks.data.documents.Documents
path: null  # a file, a folder, a glob, or a Hugging Face data set as owner/name[:config][@split]
sources: []  # in place of path: [{path: web/, weight: 3}, {path: code.parquet, weight: 1}]
text_column: text
tokenizer: ${oc.select:model.name_or_path,null}  # a Hugging Face name or folder; null reads bytes
context: 64
batch_size: 12
val_fraction: 0.01  # of each source
test_fraction: 0.0
max_held_out_tokens: null  # limits what each fraction takes from a source
val_path: null  # takes the place of val_fraction
test_path: null
encoding: null  # of files that are not Unicode, such as cp1252
separator: null  # of CSV files; null finds it in the header
quoted: true  # whether " encloses a CSV file's fields
skip_broken: false
cache_dir: null  # null is ~/.cache/chain-trainer
num_workers: null  # null is 2 on a GPU and 0 on a CPU
