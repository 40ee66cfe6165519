"""Importing torch and Lightning, which is most of a short run."""

import gc
import sys
from importlib import import_module


def import_engine() -> None:
    """Imports make lasting objects, which the collector would walk again and again.

    Frozen, they are also left alone at exit, and in the forks that run a sweep's jobs.
    """
    if "trainer.app.commands.job" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("trainer.app.commands.job")
        gc.freeze()
    finally:
        gc.enable()
