"""The Lightning package that the API's tests run under. `make test` runs them once for each."""

import os
from importlib import import_module

NAME = os.environ.get("TEST_LIGHTNING_PACKAGE", "pytorch_lightning")
pl = import_module(NAME)
tuner = import_module(f"{NAME}.tuner")
environments = import_module(f"{NAME}.plugins.environments")
