"""When a started chain closes: at the end of its Trainer call, or later if the module is deferred.

Closing gathers the weights, so that the next Trainer call can start from an ordinary module. No process may
hold all of a module that ``deferred.mark`` has marked. Its ranks therefore keep their shards and its blocks
keep running, and later calls can only evaluate it.
"""

from contextlib import ExitStack

import pytorch_lightning as pl

from trainer.chain import Refused, deferred
from trainer.engine.lightning.internals import was_interrupted


class ChainLifetime:
    """Follows the chain of one strategy from one Trainer call to the next."""

    def __init__(self) -> None:
        self.undo = ExitStack()
        """Closes the chain, and takes back all else that starting it has changed."""
        self._is_left_running = False

    def reuses_chain(self, module: pl.LightningModule, needs_new_chain: bool) -> bool:
        """Whether a Trainer call after the first one uses the earlier call's chain, and starts none.

        Args:
            module: The call's module.
            needs_new_chain: Whether the call trains, or loads a checkpoint.

        Raises:
            Refused: If the module is deferred, and the call would have to split it again.
        """
        if not deferred.applies_to(module):
            return False
        if needs_new_chain or not self._is_left_running:
            raise Refused(
                "No process holds all of this module's weights, so after its first Trainer call it can only "
                "be evaluated as it is. Build a new one."
            )
        return True

    def leave_running(self, module: pl.LightningModule) -> bool:
        """Ends a Trainer call if the module is deferred, and returns whether it is.

        The chain goes on running, unless the call has failed.
        """
        if not deferred.applies_to(module):
            return False
        self._is_left_running = True
        if was_interrupted(module):
            self.close()
        return True

    def close(self) -> None:
        """Closes a chain that was left running."""
        if self._is_left_running:
            self._is_left_running = False
            self.undo.close()
