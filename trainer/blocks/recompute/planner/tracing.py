"""Makes a dry run of forward and backward that keeps no activations, and records it as a ``Trace``."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trainer.blocks._common.function_caches import discarding_cached_results
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.executors import FakeExecutor, RealExecutor
from trainer.blocks.recompute.planner.heap import trim
from trainer.blocks.recompute.planner.kernels import Kernels
from trainer.blocks.recompute.planner.mode_sensitive import hiding_mode_sensitive
from trainer.blocks.recompute.planner.model_state import preserved_state
from trainer.blocks.recompute.planner.recorder import TraceRecorder
from trainer.blocks.recompute.planner.trace import Trace, gc_paused


def trace_pass(
    module: nn.Module,
    forward: Callable[[], Any],
    device: torch.device,
    real: bool,
    batch: Any = None,
    scratch: str | None = None,
) -> Trace:
    """Returns the trace of one pass. The module, ``batch`` and the random state are left as they were.

    Args:
        module: The model.
        forward: Returns the loss, or a mapping with a ``loss`` whose other tensors stay alive during
            backward.
        device: The device whose memory is counted.
        real: Whether to run on real tensors, and not on fake ones.
        batch: What ``forward`` runs on, if the model might change it.
        scratch: The folder for the activations of a run on real tensors.
    """
    weights = list(module.parameters())
    mode = next(
        (weight.fake_mode for weight in weights if isinstance(weight, torch_internals.FakeTensor)), None
    )
    with ExitStack() as stack:
        stack.callback(trim)
        stack.enter_context(torch_internals.unset_fake_temporarily())
        stack.enter_context(preserved_state(module, batch))
        stack.enter_context(discarding_cached_results(module))
        stack.enter_context(_quiet())
        stack.enter_context(gc_paused())
        stack.enter_context(torch.enable_grad())
        # A scripted function changes its kernels after a few calls, and this one must not count.
        stack.enter_context(torch.jit.optimized_execution(False))
        executor = RealExecutor(scratch) if real else FakeExecutor(weights, mode)
        stack.callback(executor.undo)
        kernels = Kernels(device, skips_large=mode is not None, is_stale=executor.is_stale)
        stack.callback(kernels.close)
        # A caller's autocast would otherwise keep the dry run's casts of the weights.
        stack.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        recorder = TraceRecorder(module, executor, kernels)
        with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
            with recorder.op_ids, hiding_mode_sensitive(module, recorder.hidden_from_tape):
                output = forward()
            recorder.run_backward(output.get("loss") if isinstance(output, Mapping) else output)
        return recorder.finish()


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences logs and warnings. The real pass repeats those that matter."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
