"""Handles cuDNN's own state, which can make a recomputed operation differ from its first run."""

import torch
from torch import nn

from trainer.chain import Site


def has_rnn_dropout(model: nn.Module, device: torch.device) -> bool:
    """Whether cuDNN may draw dropout masks for the model. It does so only between stacked layers."""
    return device.type == "cuda" and any(
        isinstance(module, nn.RNNBase) and module.dropout > 0 and module.num_layers > 1
        for module in model.modules()
    )


def restart_rnn_dropout(device: torch.device) -> None:
    """Makes the next masks follow from the CUDA generator's present state.

    cuDNN's dropout has its own generator, which torch seeds from the CUDA generator on the first use after
    that one's state was set. Activation checkpointing sets the state before a layer's second run, so it
    must be set before the first run too, or backward would see other masks than the forward pass.
    """
    torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


def warn_of_benchmark(site: Site, has_budget: bool) -> None:
    """Warns if cuDNN's benchmark mode is on.

    cuDNN caches its choice of algorithm for each thread, and backward runs on a thread of its own.
    """
    if site.device.type != "cuda" or not torch.backends.cudnn.benchmark:
        return
    memory = ", and the planned peak may be off by its workspace" if has_budget else ""
    site.say(
        "recompute: with cuDNN's benchmark mode, a convolution may get another algorithm when it runs again. "
        f"Gradients may then differ in the last bits{memory}. Set trainer.benchmark=false to avoid that."
    )
