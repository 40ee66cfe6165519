command: train
seed: 0
resume: null
init_from: null
run: null
strategy:
  diloco:
    k_steps: 3
    outer_lr: 0.7
    outer_momentum: 0.9
    island_size: 1
    fragments: 1
    bits: 32
    delay: null
  ema:
    decay: 0.999
    thres_steps: false
    zero_debias: true
    begin_step: 0
    exclude: []
  clip:
    by: global_norm
    max: 1.0
param_groups: []
layer_decay: 1.0
trainer:
  accelerator: auto
  devices: 2
  num_nodes: 1
  max_steps: 8
  max_epochs: null
  max_tokens: null
  max_time: null
  val_check_interval: 3
  log_every_n_steps: 1
  matmul_precision: highest
checkpoint:
  url: null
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
  warmup_steps: null
  final: 0.1
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: null
  amsgrad: false
  fused: null
model:
  _target_: tasks.toy.Net
  width: 16
  dropout: 0.1
data:
  _target_: tasks.toy.Data
  size: 24
  batch_size: 4
  num_workers: 0
  noise: 0.1
  shuffle: true
task:
  _target_: tasks.toy.Task
  fail_on_rank: null
  nan_from: null
