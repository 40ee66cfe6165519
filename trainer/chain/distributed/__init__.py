"""Process groups, the device mesh and DTensors."""
