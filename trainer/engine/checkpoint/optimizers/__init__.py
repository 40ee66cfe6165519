"""Restoring optimizers and learning rate schedulers, also under changed settings."""
