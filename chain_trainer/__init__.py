"""The package ``trainer`` under a second name, for a project that has a ``trainer`` module of its own.

``chain_trainer.blocks`` is ``trainer.blocks``, and so on.
"""

import sys
from typing import TYPE_CHECKING

from chain_trainer._finder import install

if TYPE_CHECKING:
    from trainer import *  # noqa: F403

sys.modules[__name__] = install(__name__)
