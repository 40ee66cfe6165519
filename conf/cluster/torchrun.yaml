defaults:
  - auto
  - _self_

launcher: torchrun
