# @package _global_
# Fine-tunes all weights of a chat model on your own conversations. docs/fine-tuning.md is the guide.
#   pip install ".[huggingface]"
#   python -m trainer +experiment=chat_full data.path=chats.jsonl trainer.max_epochs=2
# Without trainer.max_epochs, trainer.max_steps or trainer.max_tokens, it takes 300 steps.
defaults:
  - override /model: hf_causal_lm
  - override /data: chat
  - override /task: language_model

model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # 270 MB, Apache 2.0 licence

data:
  batch_size: 8

optimizer:
  lr: 2.0e-5
  weight_decay: 0.0

strategy:
  amp:
    dtype: native  # bf16; fp16 on a GPU without it, and fp32 on a CPU without it
  recompute: {}
  clip: {}

trainer:
  matmul_precision: high
