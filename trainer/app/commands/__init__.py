"""What the command line can do: train, sweep, plan, evaluate, predict, export and report."""
