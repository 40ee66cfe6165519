# @package _global_
# A smaller GPT at a higher learning rate, which beats nanoGPT's validation loss of 1.88 in less time.
#   python -m trainer +experiment=shakespeare_quick data.path=input.txt
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: language_model
  - override /scheduler: linear

data:
  path: ???
  context: 32
  batch_size: 32
  val_fraction: 0.1

model:
  layers: 2
  width: 64
  heads: 4

optimizer:
  lr: 1.0e-2
  betas: [0.9, 0.99]

trainer:
  max_steps: 1000
  val_check_interval: 1000
