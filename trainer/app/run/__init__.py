"""A run's folder: what it records, and how a run is resumed from it."""
