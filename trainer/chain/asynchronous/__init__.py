"""Support for blocks whose workers do not wait for each other."""
