"""Everything that touches Lightning's private API. tests/engine/test_seams.py fails when that changes."""
