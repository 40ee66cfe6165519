"""The code that extends Lightning's loops, and so depends on its private API.

tests/engine/test_lightning_internals.py fails when a part of that API that is used here changes.
"""
