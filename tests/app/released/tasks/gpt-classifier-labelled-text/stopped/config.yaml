command: train
seed: 0
resume: null
init_from: null
run: null
strategy:
  amp:
    dtype: auto
    keep_fp32: []
    master_weights: false
    init_loss_scaling: 32768.0
    incr_every_n_steps: 1000
    decr_every_n_nan_or_inf: 2
    incr_ratio: 2.0
    decr_ratio: 0.8
    use_dynamic_loss_scaling: true
  clip:
    by: global_norm
    max: 1.0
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
  lr: 0.05
  momentum: 0.9
  nesterov: false
  weight_decay: null
model:
  _target_: trainer.tasks.models.gpt.GPTClassifier
  vocab_size: from_data
  context: from_data
  num_classes: from_data
  layers: 1
  width: 4
  heads: 1
  dropout: 0.1
  rotary: true
data:
  _target_: trainer.tasks.data.labelled_text.LabelledText
  path: inputs/reviews.csv
  text_column: text
  label_column: label
  tokenizer: null
  context: 24
  batch_size: 4
  val_fraction: 0.1
  test_fraction: 0.0
  val_path: null
  test_path: null
  split_seed: 0
  labels: null
  case_sensitive: false
  encoding: null
  separator: null
  quoted: null
  skip_broken: false
  num_workers: 0
task:
  _target_: trainer.tasks.classification.Classification
  labels: from_data
  label_smoothing: 0.0
