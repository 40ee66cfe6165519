"""Exact resume: the state beyond weights and optimizers that a run needs to continue bit for bit."""
