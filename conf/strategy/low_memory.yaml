# Fewer activations are kept, and those in 16 bits.
recompute: {}
amp: {}
