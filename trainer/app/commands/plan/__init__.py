"""Predicts what a run will take before it runs: ``command=plan`` and ``auto``."""
