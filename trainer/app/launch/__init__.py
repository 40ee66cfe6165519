"""Starting a job's ranks, on one machine or under torchrun or SLURM."""
