command: train
seed: 0
resume: null
init_from: null
run: null
strategy:
  lars:
    coeff: 0.001
    weight_decay: 0.0005
    epsilon: 0.0
    exclude_from_weight_decay: []
  gradient_merge:
    k_steps: 2
    avg: true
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
  _target_: trainer.engine.schedules.Linear
  warmup: 0.05
  final: 0.0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.5
  momentum: 0.9
  nesterov: false
  weight_decay: null
model:
  _target_: trainer.tasks.models.resnet.ResNet
  num_classes: from_data
  channels: from_data
  image_size: from_data
  depths:
  - 1
  width: 2
data:
  _target_: trainer.tasks.data.image_folder.ImageFolder
  path: inputs/images
  image_size: 8
  channels: 3
  batch_size: 4
  val_fraction: 0.1
  test_fraction: 0.0
  val_path: null
  test_path: null
  split_seed: 0
  labels: null
  case_sensitive: false
  flip: false
  shift: 0
  skip_broken: false
  drop_last: false
  cache_dir: null
  num_workers: 0
task:
  _target_: trainer.tasks.classification.Classification
  labels: from_data
  label_smoothing: 0.0
