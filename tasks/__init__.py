"""The built-in tasks, models and datamodules. They are plain Lightning code, and import no block."""
