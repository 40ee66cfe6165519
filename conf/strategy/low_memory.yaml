# Activation checkpointing keeps fewer activations, and mixed precision keeps those in 16 bits.
recompute: {}
amp: {}
