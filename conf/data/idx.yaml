_target_: trainer.tasks.data.idx.Idx
path: ???  # a folder with train-images and train-labels files, or one file of images
batch_size: 128
val_fraction: 0.1
test_fraction: 0.0
val_path: null  # takes the place of val_fraction
test_path: null
split_seed: 0
labels: null  # names for the classes 0, 1, 2 and so on
flip: false
shift: 0  # pixels
crop: false  # random resized crops. A number is their smallest share of the area, and true is 0.08
rand_augment: false  # RandAugment. A number is its magnitude out of 30, and true is 9
processor: ${oc.select:model.processor,null}  # a Hugging Face image processor; null gives pixels from 0 to 1
drop_last: false
num_workers: null  # null is 2 on a GPU and 0 on a CPU
