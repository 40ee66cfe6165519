_target_: trainer.tasks.data.text.Text
path: null  # null is the manual that ships with Python
context: 64
batch_size: 12
val_fraction: 0.1
num_workers: 0
