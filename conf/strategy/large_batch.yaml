# Four batches for each update, with layer-wise rates that stay stable at that size.
lamb: {}
gradient_merge:
  k_steps: 4
clip: {}
