defaults:
  - auto
  - _self_

launcher: local
