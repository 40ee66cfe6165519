"""Running many jobs with ``-m``."""
