"""Errors of asynchronous training. Importing this does not import torch."""


class PeerLost(RuntimeError):
    """Another rank has failed or exited, so the cause of this error is to be found there."""
