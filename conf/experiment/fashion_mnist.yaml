# @package _global_
# A small CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf at Zalando Research, MIT licence).
# The data is the four .gz files of https://github.com/zalandoresearch/fashion-mnist, in one folder.
# Debian's and Ubuntu's package dataset-fashion-mnist puts them at the path below; elsewhere, set data.path.
defaults:
  - override /model: cnn
  - override /data: idx
  - override /task: classification

data:
  path: /usr/share/datasets/fashion-mnist
  labels: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  batch_size: 128
  val_fraction: 0.05

task:
  label_smoothing: 0.05

optimizer:
  lr: 3.0e-3

scheduler:
  final: 0.0

trainer:
  max_epochs: 5

checkpoint:
  monitor: val_accuracy
  mode: max
