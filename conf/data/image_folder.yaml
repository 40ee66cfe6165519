_target_: trainer.tasks.data.image_folder.ImageFolder
path: ???  # PATH/LABEL/..., or PATH/train/LABEL/... with val and test beside it
image_size: 64  # or [height, width]
channels: 3
batch_size: 32
val_fraction: 0.1
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
split_seed: 0
labels: null  # null finds them in the data
case_sensitive: false
flip: false
shift: 0  # pixels
skip_broken: false
drop_last: false
cache_dir: null  # null is ~/.cache/chain-trainer
num_workers: null  # null is 2 on a GPU and 0 on a CPU
