"""The engine's side of a block that cuts training batches into micro-batches, such as a pipeline."""
