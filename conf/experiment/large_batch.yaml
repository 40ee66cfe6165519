# @package _global_
# LAMB on a small GPT at 16 times the batch size, for a sixteenth of the steps. '~strategy.lamb' gives AdamW.
# The data is your own text; without data.path, it is the manual that ships with Python.
# docs/recipes.md compares the two on Tiny Shakespeare.
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: language_model

data:
  context: 64
  batch_size: 128

model:
  layers: 2
  width: 64

optimizer:
  lr: 4.0e-2

scheduler:
  warmup: 0.2

strategy:
  lamb: {}
  clip: {}

trainer:
  max_steps: 128
  val_check_interval: 128
