# Four batches for each update, with layer-wise learning rates for that batch size.
lamb: {}
gradient_merge:
  k_steps: 4
clip: {}
