_target_: trainer.tasks.data.image_folder.ImageFolder
path: ???  # PATH/LABEL/..., or PATH/train/LABEL/... with val and test beside it
image_size: null  # a number or [height, width]; null is the processor's size, or else 64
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
crop: false  # random resized crops. A number is their smallest share of the area, and true is 0.08
rand_augment: false  # RandAugment. A number is its magnitude out of 30, and true is 9
processor: ${oc.select:model.processor,null}  # a Hugging Face image processor; null gives pixels from 0 to 1
skip_broken: false
drop_last: false
cache: true  # false decodes images as it reads them
cache_dir: null  # null is ~/.cache/chain-trainer
num_workers: null  # null is 2 on a GPU and 0 on a CPU
