# A thousandth of each large tensor on the wire, reached over the first 200 updates.
dgc:
  sparsity: [0.75, 0.9375, 0.984, 0.996, 0.999]
  rampup_step: 200
clip: {}
