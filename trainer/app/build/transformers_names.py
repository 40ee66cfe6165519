"""Gives a Hugging Face file's tensors the names and layout that they have in the model."""

import copy
from typing import Any

import torch
from torch import Tensor

from trainer.app.console import without_load_reports
from trainer.chain import deferred


def as_transformers_loads(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns ``tensors`` renamed and joined as ``from_pretrained`` does it for the class of ``model``.

    For example, files name GPT-NeoX's head ``embed_out``, and hold each expert of a mixture apart. Deferred
    tensors stay deferred. If transformers cannot convert them, they are returned as they are.
    """
    try:
        # The caller reports what does not fit.
        with without_load_reports(), torch.random.fork_rng(devices=[]), deferred.building():
            loaded, report = type(model).from_pretrained(
                None,
                config=copy.deepcopy(model.config),
                state_dict=dict(tensors),
                dtype=model.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError:
        return tensors
    state = {name: value for name, value in loaded.state_dict().items() if name not in report["missing_keys"]}
    # Only the names and shapes of these matter, because they are not loaded.
    state |= {name: torch.empty(shape, device="meta") for name, shape, _ in report["mismatched_keys"]}
    return state | {name: torch.empty(0, device="meta") for name in report["unexpected_keys"]}
