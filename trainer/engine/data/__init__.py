"""Training loaders that resume at an exact position, and evaluation loaders that count each sample once."""
