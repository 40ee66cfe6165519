command: train
seed: 0
resume: null
init_from: null
run: null
strategy:
  recompute:
    checkpoints: []
    budget: null
    offload: null
    scratch: null
  ema:
    decay: 0.999
    thres_steps: false
    zero_debias: true
    begin_step: 0
    exclude: []
param_groups: []
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_steps: 8
  max_epochs: null
  max_time: null
  val_check_interval: 3
  log_every_n_steps: 1
checkpoint:
  every_n_steps: null
  every_minutes: 10
  keep: 3
  background: true
  monitor: null
  mode: min
  max_nonfinite_steps: 25
  allow_changed_data: false
  trust: false
sweep:
  stop_on_failure: false
callbacks: null
cluster:
  launcher: auto
  address: null
  port: null
  node_rank: null
  timeout: 900
logger: null
scheduler:
  _target_: trainer.engine.schedules.Cosine
  warmup: 0.05
  final: 0.1
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  weight_decay: null
  amsgrad: false
  fused: null
model:
  _target_: trainer.tasks.models.huggingface.causal_lm
  name_or_path: inputs/gpt2
  pretrained: true
  config: {}
  vocab_size: from_data
  context: from_data
data:
  _target_: trainer.tasks.data.text.Text
  path: inputs/text.txt
  tokenizer: inputs/gpt2
  context: 8
  batch_size: 4
  val_fraction: 0.1
  test_fraction: 0.0
  val_path: null
  test_path: null
  pattern: '*'
  encoding: null
  cache_dir: null
  num_workers: 0
task:
  _target_: trainer.tasks.language_model.LanguageModel
