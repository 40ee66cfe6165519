# @package _global_
# Fine-tunes an image model from the Hugging Face hub (DINOv2 small: 90 MB, Apache 2.0 licence) on a folder
# that has a folder of images for each label.
#   pip install ".[huggingface,images]"
#   python -m trainer +experiment=image_finetune data.path=photos/
defaults:
  - override /model: hf_image_classifier
  - override /data: image_folder
  - override /task: classification

model:
  name_or_path: facebook/dinov2-small

data:
  batch_size: 32
  crop: 0.35
  flip: true
  rand_augment: 9

task:
  label_smoothing: 0.1
  mixup: 0.8
  cutmix: 1.0

optimizer:
  lr: 1.0e-4
  weight_decay: 0.05

layer_decay: 0.8

scheduler:
  warmup: 0.1
  final: 0.0

trainer:
  max_epochs: 10
  matmul_precision: high

checkpoint:
  monitor: val_accuracy
  mode: max
