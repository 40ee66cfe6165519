"""Brings the training loaders to their saved positions, after checking that the data is the same."""

from trainer.chain import Refused, Site
from trainer.chain.runtime import State
from trainer.engine.data.base import ALLOW_CHANGED_DATA, ResumableLoader
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop


class DataPosition:
    """Keeps the fingerprint of a fit's training data, and loads the loaders' positions."""

    def __init__(self, loop: ExactFitLoop, site: Site) -> None:
        self.loop = loop
        self.site = site
        self.fingerprint = ""
        self._fingerprinted: list[ResumableLoader] | None = None

    def take_fingerprint(self) -> None:
        """Updates the fingerprint if the loaders are new. A data module's ``fingerprint()`` has priority."""
        if self._fingerprinted == self.loop.loaders:
            return
        self._fingerprinted = list(self.loop.loaders)
        # Needed in either case: a loader learns from it whether its samples can be repeated.
        fingerprints = [loader.take_fingerprint() for loader in self.loop.loaders]
        custom = getattr(self.loop.trainer.datamodule, "fingerprint", None)  # type: ignore[attr-defined]
        self.fingerprint = digest(custom() if callable(custom) else fingerprints)

    def restore(self, saved: State, same_replicas: bool) -> None:
        """Makes the loaders continue where the saved run stopped. All ranks call it.

        Args:
            saved: The resume state of the saved rank that this one continues.
            same_replicas: Whether the saved run had as many data-parallel replicas as this one.

        Raises:
            Refused: If the data has changed, or if its position has no meaning under the new settings.
        """
        if not saved["position"]["loaders"]:
            return
        if not self._has_changed(saved, same_replicas):
            self._load_positions(saved)
        elif self.loop.strategy.allow_changed_data:
            self.site.say("The training data has changed, so the run goes on with a new epoch.")
            self.loop.end_epoch_here()
        else:
            raise Refused(
                f"The training data has changed since the checkpoint was written. {ALLOW_CHANGED_DATA}"
            )

    def _has_changed(self, saved: State, same_replicas: bool) -> bool:
        # With another number of replicas, only the first is sure to see the data that it saw before.
        is_comparable = same_replicas or self.site.ranks.rank == 0
        differs = is_comparable and saved["fingerprint"] != self.fingerprint
        differs_anywhere = bool(self.site.world.all_reduce_numbers([differs], "max")[0])
        return differs_anywhere or len(saved["position"]["loaders"]) != len(self.loop.loaders)

    def _load_positions(self, saved: State) -> None:
        loop = self.loop
        positions = saved["position"]["loaders"]
        layout_changed = changed_mid_pass = False
        for loader, position, layout in zip(loop.loaders, positions, saved["layouts"], strict=True):
            if layout == loader.layout():
                loader.load(position)
                continue
            layout_changed = True
            if not position["over"]:
                changed_mid_pass = True
                # This refuses a pass that cannot be continued under the new layout.
                loader.batches_left(position)
            if loader.can_take_over(position, layout):
                loader.load(position)
            elif position["over"]:
                self.site.say(
                    "Under the new settings, what the sampler or stream kept from earlier epochs is not "
                    "restored."
                )

        if changed_mid_pass:
            if saved["window"]["count"]:
                self.site.say("The update under way mixes batches of the old and the new size.")
            # Shorter loaders start again, so the longest one decides when the epoch ends.
            pairs = zip(loop.loaders, positions, strict=True)
            longest, position = max(pairs, key=lambda pair: pair[0].length or 0)
            count = longest.batches_left(position)
            loop.recount_batches(count)
            self.site.say(
                f"The epoch goes on from the samples consumed, with {count} batches of the new size left."
            )
        elif layout_changed and loop.resuming and saved["position"]["fetched"] and loop.loaders[0].length:
            # The epoch's data is used up, and only its end is left to do.
            loop.recount_batches(0)
