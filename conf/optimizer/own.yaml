# @package _global_
# The task's configure_optimizers builds the optimizer and its schedule.
defaults:
  - override /scheduler: constant

optimizer:
  own: true
