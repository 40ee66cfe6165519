"""The command line, config checks, run folders and sweeps. The only package that knows Hydra."""
