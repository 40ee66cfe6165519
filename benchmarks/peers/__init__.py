"""Ours and the peers, in turn: ``python -m benchmarks.peers --help``."""
