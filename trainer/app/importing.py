"""Imports torch and Lightning, which takes most of the time of a short run."""

import gc
import sys
from importlib import import_module


def import_engine() -> None:
    """Imports the training code with the garbage collector paused, and then freezes the new objects.

    Imports make long-lived objects, which the collector would scan again and again. Frozen ones are also
    skipped at exit, and in the forks that run a sweep's jobs.
    """
    if "trainer.app.commands.job" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        import_module("trainer.app.commands.job")
        gc.freeze()
    finally:
        gc.enable()
