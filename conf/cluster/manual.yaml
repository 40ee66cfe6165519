# Give each node cluster.address and its own cluster.node_rank.
defaults:
  - auto
  - _self_

launcher: manual
