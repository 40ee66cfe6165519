"""Loaders that continue exactly, and that count each evaluation sample once."""
