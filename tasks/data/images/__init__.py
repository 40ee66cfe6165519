"""The way from an image file to a model's input: reading, augmentation and preprocessing."""
