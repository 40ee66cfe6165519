# @package _global_
# Fine-tunes a chat model with LoRA on your own conversations. docs/fine-tuning.md is the guide.
#   pip install ".[huggingface,lora]"
#   python -m trainer +experiment=chat_lora data.path=chats.jsonl trainer.max_epochs=2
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
  lr: 2.0e-4
  weight_decay: 0.0

strategy:
  lora: {}
  amp:
    dtype: native  # bf16; fp16 on a GPU without it, and fp32 on a CPU without it
  recompute: {}
  clip: {}

trainer:
  matmul_precision: high
