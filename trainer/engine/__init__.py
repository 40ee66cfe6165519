"""Runs a chain of blocks under Lightning, with checkpoints and exact resume.

Start at ``strategy``. It has ``setup`` start the chain, ``step`` make each update, and ``chain_lifetime``
close the chain. docs/architecture.md lists the folders.
"""
