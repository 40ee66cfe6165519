"""Keeps a forward and backward pass within a memory budget, one ATen operation at a time.

``tracing`` records a pass, ``search`` chooses what not to keep, ``timeline`` says what a choice costs,
and ``tape`` carries it out. ``budgeted`` ties them to a run.
"""
