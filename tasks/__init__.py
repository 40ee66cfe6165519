"""Built-in tasks, models and data. They know nothing of the trainer or its blocks."""
