"""Where a checkpoint's tensors are held until they are written."""
