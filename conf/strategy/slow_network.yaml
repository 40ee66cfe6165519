# Deep Gradient Compression: sends 0.1% of each large tensor, after a warm-up of 200 updates.
dgc:
  sparsity: [0.75, 0.9375, 0.984, 0.996, 0.999]
  rampup_step: 200
clip: {}
