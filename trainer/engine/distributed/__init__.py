"""Process groups and DDP under Lightning, and keeping the replicas equal."""
