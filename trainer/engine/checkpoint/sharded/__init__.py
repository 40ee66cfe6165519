"""Checkpoints that are folders, to which each rank writes its own shards."""
