# docs/reference.md lists every key.
defaults:
  - _self_
  # A file may choose the groups that are listed before its own.
  - cluster: auto
  - logger: none
  - scheduler: cosine
  - optimizer: adamw
  - model: gpt
  - data: text
  - task: language_model
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

command: train
seed: 0
resume: null
init_from: null
run: null

strategy: {}
param_groups: []
layer_decay: 1.0

# Any other argument of pl.Trainer may be set here too.
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_steps: auto
  max_epochs: null
  max_tokens: null
  max_time: null
  val_check_interval: auto
  log_every_n_steps: 10
  matmul_precision: highest  # high lets a GPU use TF32

checkpoint:
  url: null  # object storage in place of the run's folder, such as s3://BUCKET/RUN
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

hydra:
  output_subdir: null
  run:
    dir: outputs/${run_name:}
  sweep:
    dir: outputs/${run_name:}
