"""Building the data, the model, the task, the optimizer and the loggers from a config."""
