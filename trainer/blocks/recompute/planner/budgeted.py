"""The runtime of ``recompute`` with a ``budget`` or ``offload``."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.recompute import Recompute, cudnn
from trainer.blocks.recompute.planner.plan import Plan
from trainer.blocks.recompute.planner.planning import Planning
from trainer.blocks.recompute.planner.shapes import Shape
from trainer.blocks.recompute.planner.stores import Disk, Host, Store, is_in_memory
from trainer.blocks.recompute.planner.tape import Tape
from trainer.blocks.recompute.planner.trace import Trace
from trainer.chain import Refused, Runtime, Site
from trainer.chain.runtime import State

# Sizes that depend on the data will vary again, so a new plan leaves more headroom than was just missing.
_HEADROOM_FACTOR = 1.5


class Budgeted(Runtime):
    """Makes plans from dry runs, and has each training step follow one.

    It holds a plan for each batch shape that no other covers. All ranks hold the same plans, and a checkpoint
    saves them.
    """

    def __init__(self, settings: Recompute, site: Site) -> None:
        self.settings = settings
        self.site = site
        self.planning = Planning(site.module, settings, site.device)
        self.plans: list[tuple[Shape, Plan]] = []
        """Each plan with the batch shape that it was made for, highest plain peak first."""
        self.highest_plain_peak = 0
        """The highest plain peak so far, which a fractional budget refers to."""
        self.headroom = 0
        """The bytes that plans leave unused, because a pass has kept more than its plan predicted."""
        self.surplus = 0
        """The most by which a pass on this rank has exceeded its plan."""
        self.restored = False
        """Whether the plans come from a checkpoint, and have yet to be checked against a new trace."""
        self.undo: Callable[[], None] | None = None
        """Removes the wrapper around ``training_step``, if one is installed."""

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if not optimizers:
            return
        cudnn.warn_of_benchmark(self.site, has_budget=self.settings.budget is not None)
        if self.settings.offload == "disk" or self.settings.scratch is not None:
            self._check_scratch_folder()

    def _check_scratch_folder(self) -> None:
        folder = self.settings.scratch or tempfile.gettempdir()
        key = self.settings.key("scratch")
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise Refused(
                f"{key}: cannot write to {folder}: {error.strerror}. Name another folder."
            ) from None
        if self.settings.offload == "disk" and self.site.device.type == "cpu" and is_in_memory(folder):
            self.site.say(f"recompute: {folder} is in RAM, so offloading to it saves nothing. Set {key}.")

    @property
    def current(self) -> Plan | None:
        """The plan for the largest batch."""
        return self.plans[0][1] if self.plans else None

    def _plan_for(self, shape: Shape) -> Plan | None:
        return next((plan for known, plan in self.plans if known.covers(shape)), None)

    def dry_run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        self.close()
        shape = Shape.of(self.site.module, batch)
        # All ranks make the dry run, since a forward pass may contain collectives, and all are refused.
        unplanned, surplus = self.site.ranks.all_reduce_numbers(
            [self._plan_for(shape) is None, self.surplus], "max"
        )
        if surplus > self.headroom:
            self.headroom = int(_HEADROOM_FACTOR * surplus)
            self.plans = []
        if unplanned or self.restored or not self.plans:
            self._plan(shape, self._trace(lambda: self._step_output(forward, batch), batch))
        plan = self._plan_for(shape)
        if plan is not None:
            self._around_next_step(lambda step: self._follow(plan, step))

    def _step_output(self, forward: Callable[[Any], Tensor], batch: Any) -> dict[str, Any]:
        """Returns the loss and all else that ``training_step`` returns, which lives through backward."""
        outputs = []

        def keep(step: Callable[[], Any]) -> Any:
            outputs.append(step())
            return outputs[-1]

        self._around_next_step(keep)
        try:
            return {"loss": forward(batch), "rest": outputs}
        finally:
            self.close()

    def _trace(self, forward: Callable[[], Any], batch: Any) -> Trace:
        """Traces on fake tensors if every rank can, and otherwise on real ones."""
        trace = self.planning.on_fake_tensors(forward, batch)
        if self.site.ranks.all_reduce_numbers([trace is None], "max")[0] or trace is None:
            return self.planning.on_real_tensors(forward, batch)
        return trace

    def _plan(self, shape: Shape, trace: Trace) -> None:
        """Plans for ``shape`` unless a plan covers it, and shares new plans between the ranks.

        Raises:
            Refused: On all ranks, if any of them cannot meet the budget.
        """
        ranks = self.site.ranks
        planner = self.planning.planner(trace)
        first = not self.highest_plain_peak
        plain_peak = planner.plain_peak if trace.trains else 0
        self.highest_plain_peak = int(
            ranks.all_reduce_numbers([max(self.highest_plain_peak, plain_peak)], "max")[0]
        )
        limit = self.settings.limit(self.highest_plain_peak)
        known = self._plan_for(shape)
        if self.restored:
            # The machine, the precision or the model's code may have changed since the plans were saved.
            stale = known is not None and trace.trains and not planner.can_follow(known, limit)
            if ranks.all_reduce_numbers([stale], "max")[0]:
                self.plans = []
                known = None
            self.restored = False
        own = None
        if known is None and trace.trains:
            own = shape, planner.plan(None if limit is None else limit - self.headroom)
        entries = [entry for entry in ranks.all_gather_object(own) if entry is not None]
        highest = max((plan for _, plan in entries), key=lambda plan: plan.peak, default=None)
        if limit is not None and highest is not None and highest.peak > limit:
            batch = "this model and batch" if first else "this batch, which is unlike the earlier ones,"
            raise self.planning.refusal(highest, self.highest_plain_peak, batch)
        self._adopt(entries)

    def _adopt(self, entries: list[tuple[Shape, Plan]]) -> None:
        """Adds plans, and drops those whose shape a larger one covers."""
        before = self.current
        candidates = sorted(self.plans + entries, key=lambda entry: -entry[1].plain_peak)
        self.plans = []
        for shape, plan in candidates:
            if self._plan_for(shape) is None:
                self.plans.append((shape, plan))
        if self.current is not before:
            self.site.say(f"recompute {self.describe()}.")

    def _around_next_step(self, around: Callable[[Callable[[], Any]], Any]) -> None:
        """Wraps the next call of ``training_step`` only, so that no copy or pickle of the module holds it."""
        module: Any = self.site.module
        attributes, inner = vars(module), module.training_step
        own = "training_step" in attributes

        def training_step(*args: Any, **kwargs: Any) -> Any:
            self.close()
            return around(lambda: inner(*args, **kwargs))

        def undo() -> None:
            attributes["training_step"] = inner
            if not own:
                del attributes["training_step"]

        training_step.__wrapped__ = inner  # type: ignore[attr-defined]
        attributes["training_step"] = training_step
        self.undo = undo

    def _store(self) -> Store:
        return Host(self.site.device) if self.settings.offload == "host" else Disk(self.settings.scratch)

    def _follow(self, plan: Plan, step: Callable[[], Any]) -> Any:
        """Runs ``step`` under ``plan``, and warns if it kept so much that the budget may be exceeded."""
        tape = Tape(self.site.module, plan, self.site.device, self._store() if plan.offload else None)
        with tape.recording():
            output = step()
        surplus = tape.kept - plan.kept
        limit = self.settings.limit(self.highest_plain_peak)
        if limit is not None and plan.peak + surplus > limit and surplus > max(self.surplus, self.headroom):
            self.surplus = surplus
            logging.getLogger("trainer").warning(
                f"recompute: a batch kept {show_bytes(surplus)} more than the planned one, although it is no "
                f"larger, so this step may exceed {self.planning.key}. The model's memory depends on its "
                "data or on chance. The next plan leaves that much room, as far as it can."
            )
        return output

    def describe(self) -> str:
        settings, plan = self.settings, self.current
        if plan is None:
            goals = []
            if settings.budget is not None:
                goals.append(f"stays within a budget of {settings.budget}")
            if settings.offload is not None:
                goals.append(f"offloads to {settings.offload}")
            return f"{' and '.join(goals)}, by a plan made on the first batch"
        return (
            f"peaks at {show_bytes(plan.peak)} (plain: {show_bytes(plan.plain_peak)}"
            f"{', measured on a real batch' if plan.real else ''}) for {plan.extra_flops:.1%} more FLOPs: "
            f"it {plan.describe()}"
        )

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {} if self.current is None else {"planned_peak_bytes": self.current.peak}

    def _settings_json(self) -> str:
        """Returns the settings that plans depend on. Plans saved under other settings are discarded."""
        return self.settings.model_dump_json(exclude={"scratch"})

    def state_dict(self) -> State:
        plans = [[asdict(shape), asdict(plan)] for shape, plan in self.plans]
        # Checkpoints fix these keys.
        return {
            "terms": self._settings_json(),
            "basis": self.highest_plain_peak,
            "room": self.headroom,
            "plans": plans,
        }

    def load_state_dict(self, state: State) -> None:
        if state.get("terms") == self._settings_json():
            self.highest_plain_peak = state["basis"]
            self.headroom = state["room"]
            self.restored = True
            self.plans = [(Shape(**shape), Plan(**plan)) for shape, plan in state["plans"]]

    def close(self) -> None:
        if self.undo is not None:
            self.undo()
            self.undo = None
