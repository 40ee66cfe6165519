# null leaves an argument to torch's default.
_target_: torch.optim.Adam
lr: 3.0e-3
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: null
amsgrad: false
fused: null  # null takes the fused kernel where it applies
