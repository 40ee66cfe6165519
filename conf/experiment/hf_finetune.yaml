# @package _global_
# Fine-tunes a causal language model from the Hugging Face hub (distilgpt2: 350 MB, Apache 2.0 licence).
# The data is your own text file or folder; without data.path, it is the manual that ships with Python.
#   pip install ".[huggingface]"
#   python -m trainer +experiment=hf_finetune data.path=corpus.txt
defaults:
  - override /model: hf_causal_lm
  - override /data: text
  - override /task: language_model

model:
  name_or_path: distilbert/distilgpt2

data:
  context: 128
  batch_size: 4
  val_fraction: 0.02

optimizer:
  lr: 1.0e-4

trainer:
  max_steps: 100
  val_check_interval: 50
