"""The Lightning adapter."""
