command: train
seed: 0
resume: null
init_from: null
run: null
strategy:
  localsgd:
    k_steps: 3
    begin_step: 1
    adaptive: false
    max_k_steps: null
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
  monitor: val_loss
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
  _target_: trainer.engine.schedules.Constant
optimizer:
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0.9
  nesterov: false
  weight_decay: null
model:
  _target_: trainer.tasks.models.cnn.CNN
  num_classes: from_data
  channels: from_data
  image_size: from_data
  widths:
  - 2
  hidden: 4
  dropout: 0.25
data:
  _target_: trainer.tasks.data.idx.Idx
  path: inputs/idx
  batch_size: 4
  val_fraction: 0.1
  test_fraction: 0.0
  val_path: null
  test_path: null
  split_seed: 0
  labels: null
  flip: true
  shift: 1
  drop_last: false
  num_workers: 0
task:
  _target_: trainer.tasks.classification.Classification
  labels: from_data
  label_smoothing: 0.0
