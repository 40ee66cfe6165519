"""Fine-tuning beside TRL, and the output head beside the plain one."""
