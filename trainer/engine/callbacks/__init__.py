"""The callbacks of a command-line run: when to save and stop, divergence, metrics.csv and progress."""
