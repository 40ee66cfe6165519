# @package _global_
# A character-level GPT at the budget of nanoGPT's CPU example.
# The data is Andrej Karpathy's Tiny Shakespeare, 1.1 MB:
#   https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
#   python -m trainer +experiment=shakespeare data.path=input.txt
defaults:
  - override /model: gpt
  - override /data: text
  - override /task: language_model

data:
  path: ???
  context: 64
  batch_size: 12
  val_fraction: 0.1

model:
  layers: 4
  width: 128
  heads: 4

optimizer:
  lr: 2.0e-3

trainer:
  max_steps: 2000
  val_check_interval: 500
