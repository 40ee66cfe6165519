"""What a checkpoint holds, and how it is written, kept and read."""
