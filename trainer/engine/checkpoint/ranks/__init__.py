"""State that differs between ranks: gathering it for a checkpoint, and giving it back on any mesh."""
