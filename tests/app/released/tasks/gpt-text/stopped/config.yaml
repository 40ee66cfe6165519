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
  lamb:
    weight_decay: 0.01
    exclude_from_weight_decay: []
    always_adapt: false
  dgc:
    sparsity:
    - 0.999
    rampup_begin_step: 0
    rampup_step: 1
    min_numel: 60
param_groups: []
trainer:
  accelerator: auto
  devices: 2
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
  _target_: trainer.tasks.models.gpt.GPT
  vocab_size: from_data
  context: from_data
  layers: 1
  width: 4
  heads: 1
  dropout: 0.0
  rotary: true
data:
  _target_: trainer.tasks.data.text.Text
  path: inputs/text.txt
  tokenizer: null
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
