_target_: trainer.tasks.data.labelled_text.LabelledText
path: ???  # CSV, TSV, JSON or Parquet: a file, a folder, a glob, or a Hugging Face data set
text_column: text  # a name, or a position from 1 in a table without a header
label_column: label  # under task.multi_label, also a list with a column for each label
tokenizer: ${oc.select:model.name_or_path,null}  # a Hugging Face name or folder; null reads bytes
context: 128  # longer texts are truncated, with a warning
batch_size: 16
val_fraction: 0.1
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
split_seed: 0
labels: null  # null finds them in the data
case_sensitive: false
multi_label: ${oc.select:task.multi_label,false}
label_separator: null  # between a cell's labels; null finds a comma, semicolon or vertical bar
decimal: null  # point or comma, for task=regression; null finds it
encoding: null  # of files that are not Unicode, such as cp1252
separator: null  # null finds it in the header
quoted: null  # whether " encloses fields; null finds out
skip_broken: false
num_workers: null  # null is 2 on a GPU and 0 on a CPU
