_target_: trainer.tasks.data.text.Text
path: null  # a file or a folder; null is the manual that ships with Python
tokenizer: ${oc.select:model.name_or_path,null}  # a Hugging Face name or folder; null reads bytes
context: 64
batch_size: 12
val_fraction: 0.1
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
pattern: "*"  # which files of a folder to read
encoding: null  # of files that are not Unicode, such as cp1252
cache_dir: null  # null is ~/.cache/chain-trainer
num_workers: null  # null is 2 on a GPU and 0 on a CPU
