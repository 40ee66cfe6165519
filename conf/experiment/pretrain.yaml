# @package _global_
# Pretrains a Llama-style model of 50M parameters on your own documents. docs/pretraining.md is the guide.
#   pip install ".[huggingface,datasets]"
#   python -m trainer +experiment=pretrain data.path=corpus/ trainer.max_tokens=1e9
# Without trainer.max_tokens, trainer.max_steps or trainer.max_epochs, it takes 300 steps.
defaults:
  - override /model: hf_causal_lm
  - override /data: documents
  - override /task: language_model
  - override /scheduler: wsd

model:
  name_or_path: null
  pretrained: false
  eos_token_id: from_data
  config:  # The vocabulary and the context come from the data.
    model_type: llama
    num_hidden_layers: 8
    hidden_size: 512
    intermediate_size: 1536
    num_attention_heads: 8
    num_key_value_heads: 4
    tie_word_embeddings: true

data:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # 49,152 tokens, Apache 2.0 licence. bytes needs no download
  context: 1024
  batch_size: 8
  max_held_out_tokens: 250000

optimizer:
  lr: 1.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1

strategy:
  amp:
    dtype: native  # bf16; fp16 on a GPU without it, and fp32 on a CPU without it
  clip: {}

trainer:
  val_check_interval: 1000
  matmul_precision: high
