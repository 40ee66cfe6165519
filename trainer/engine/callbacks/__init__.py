"""What keeps a run in a folder alive and on record: signals, checkpoints, history and progress."""
