_target_: trainer.tasks.data.chat.Chat
path: ???  # JSON Lines, JSON, CSV or Parquet: a file, a folder, a glob, or a Hugging Face data set
tokenizer: ${oc.select:model.name_or_path,null}  # a Hugging Face name or folder; null reads bytes
template: null  # null is the tokenizer's own; or chatml, a Jinja file, or a tokenizer that has one
context: 1024  # the most tokens in an example
batch_size: 8  # examples
batch_tokens: null  # fills each batch up to this many tokens, in place of batch_size
train_on: assistant  # or all
too_long: refuse  # or cut, skip
packing: auto  # or true, false
skip_broken: false  # true leaves out rows that cannot be used, with a warning
val_fraction: 0.05
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
split_seed: 0
encoding: null  # of files that are not Unicode, such as cp1252
separator: null  # of CSV files; null finds it
quoted: true  # false takes double quotes in a CSV file as text
cache_dir: null  # null is ~/.cache/chain-trainer
num_workers: null  # null is 2 on a GPU and 0 on a CPU
