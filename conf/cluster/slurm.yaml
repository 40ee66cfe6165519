defaults:
  - auto
  - _self_

launcher: slurm
