"""Finding a model's derived tensors before its weights are averaged, and fitting them afterwards."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from trainer.blocks._common.derived.observers import WeightRange, is_observer, weight_ranges
from trainer.blocks._common.derived.spectral import (
    SingularVectors,
    custom_singular_vectors,
    torch_singular_vectors,
)
from trainer.blocks._common.derived.values import Kind, Reader, is_vector, kinds_of
from trainer.blocks._common.tensors import Statistics, is_inexact
from trainer.chain import Site
from trainer.chain.checksums import checksums
from trainer.chain.distributed.dtensor import is_distributed, local

_NORM_STATISTICS = ("running_mean", "running_var")

Cached = dict[tuple[nn.Module, str], Tensor]


class Derived:
    """Finds and averages a model's derived tensors. All ranks must call its methods together.

    Args:
        site: Where the block runs.
        statistics: The model's buffers.
    """

    def __init__(self, site: Site, statistics: Statistics) -> None:
        self.site = site
        self.statistics = statistics
        self.read = Reader(site)
        known = {
            id(vector) for pair in torch_singular_vectors(site.module, self.read) for vector in pair.tensors
        }
        self.owners = {
            name: owner
            for name, (owner, key) in statistics.locations.items()
            if key not in _NORM_STATISTICS and not is_observer(owner) and id(getattr(owner, key)) not in known
        }
        """The tensors whose kind only their values can tell, by name, with their modules."""
        for name, weight in site.weights.items():
            if weight.is_meta:
                # Another stage of a pipeline holds it.
                continue
            # Older implementations of spectral norm keep their vectors as frozen parameters.
            if not weight.requires_grad and is_inexact(weight) and is_vector(weight):
                self.owners[name] = site.module.get_submodule(name.rpartition(".")[0])

    def _get(self, name: str) -> Tensor | None:
        """Returns the tensor, or None for a buffer that is gone or a parameter that has been unfrozen."""
        if name not in self.site.weights:
            return self.statistics.get(name)
        return None if self.site.weights[name].requires_grad else self.site.weights[name]

    def _kinds(self, tensors: Sequence[Tensor | None]) -> list[Kind]:
        values = [None if tensor is None else self.read(tensor) for tensor in tensors]
        return kinds_of(values, self.site.ranks, self.site.device)

    @torch.no_grad()
    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replaces tensors with their mean over ranks. Masks and unit rows get the values of rank 0."""
        unknown = {id(self._get(name)) for name in self.owners}
        # Reading a DTensor needs all ranks of its mesh, whose shards need not all be among ``tensors``.
        tested = [tensor for tensor in tensors if id(tensor) in unknown and not is_distributed(tensor)]
        kinds = dict(zip(tested, self._kinds(tested), strict=True))
        not_averaged = {tensor: None for tensor, kind in kinds.items() if kind in (Kind.MASK, Kind.UNIT_ROWS)}
        self.site.ranks.average_([local(tensor) for tensor in tensors if tensor not in not_averaged])
        self.site.ranks.broadcast_(list(not_averaged))
        for tensor, kind in kinds.items():
            if kind is Kind.UNIT_VECTOR:
                tensor.div_(torch.linalg.vector_norm(tensor).clamp_min(torch.finfo(tensor.dtype).tiny))

    @torch.no_grad()
    def survey(self, left_alone: Collection[Tensor | None] = ()) -> "Survey":
        """Finds the derived tensors. Call it before the weights are averaged, while the two still match.

        Args:
            left_alone: Tensors that must not be refitted.
        """
        module = self.site.module
        tensors = [self._get(name) for name in self.owners]
        masks: list[Tensor] = []
        normalized: list[Tensor] = []
        unit_vectors = defaultdict(list)
        for owner, tensor, kind in zip(self.owners.values(), tensors, self._kinds(tensors), strict=True):
            if tensor is None or kind is Kind.ORDINARY:
                continue
            if kind is Kind.MASK:
                masks.append(tensor)
            else:
                normalized.append(tensor)
            if kind is Kind.UNIT_VECTOR:
                unit_vectors[owner].append(tensor)
        fits: list[SingularVectors | WeightRange] = [
            *torch_singular_vectors(module, self.read),
            *custom_singular_vectors(module, unit_vectors, self.read, self.site.ranks),
            *weight_ranges(module, self.read),
        ]
        excluded = set(map(id, left_alone))
        wanted = [fit for fit in fits if excluded.isdisjoint(map(id, fit.tensors))]
        return Survey(self, wanted, masks, [*normalized, *(t for fit in fits for t in fit.tensors)])


class Survey:
    """The derived tensors of a model at one moment.

    Args:
        derived: What found them.
        fits: Those that can be computed again from a weight.
        masks: Those of zeros and ones.
        others: Any further ones that must not be averaged.
    """

    def __init__(
        self,
        derived: Derived,
        fits: Sequence[SingularVectors | WeightRange],
        masks: Sequence[Tensor],
        others: Sequence[Tensor],
    ) -> None:
        self._site = derived.site
        self._read = derived.read
        self._fits = [(fit, checksums([fit.source()]).item()) for fit in fits]
        self._observed = {
            (module, name): buffer
            for module in self._site.module.modules()
            if is_observer(module)
            for name, buffer in module.named_buffers(recurse=False)
        }
        self.masks = set(masks)
        self.not_averaged = {*masks, *others, *self._observed.values()}
        """The tensors that must not be replaced with their average over time."""
        self._refitted: Cached = {}

    @torch.no_grad()
    def refit(self) -> None:
        """Fits the derived tensors to the weights, where those have changed since the survey."""
        for fit, before in self._fits:
            weight = fit.source()
            stale = not fit.is_intact(self._read) or checksums([weight]).item() != before
            if self._site.ranks.all_reduce_numbers([stale], "max")[0]:
                fit.fit(weight)
        self._refitted = self._recompute_cached()

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """On exit, undoes ``refit`` and whatever a forward pass inside derives from the averaged weights."""
        with torch.no_grad():
            tensors = [*(t for fit, _ in self._fits for t in fit.tensors), *self._observed.values()]
            values = {tensor: tensor.clone() for tensor in tensors}
            before = {(module, name): getattr(module, name) for module, name, _ in self._caching_hooks()}
            current = self._recompute_cached()
        try:
            yield
        finally:
            with torch.no_grad():
                for (module, name), buffer in self._observed.items():
                    # An observer gives its buffers their shapes when it first runs.
                    setattr(module, name, buffer.resize_(values[buffer].shape))
                for tensor, value in values.items():
                    tensor.copy_(value)
            for (module, name), value in before.items():
                # Where a forward pass ran, it would have left the value that the training weights give.
                ran = getattr(module, name) is not self._refitted.get((module, name))
                if name in vars(module):
                    setattr(module, name, current[module, name] if ran else value)

    def _caching_hooks(
        self,
    ) -> Iterator[tuple[nn.Module, str, WeightNorm | SpectralNorm | BasePruningMethod]]:
        """Yields the hooks that compute a weight before each forward pass, and keep it as an attribute."""
        for module in self._site.module.modules():
            for hook in module._forward_pre_hooks.values():
                if isinstance(hook, WeightNorm | SpectralNorm):
                    yield module, hook.name, hook
                elif isinstance(hook, BasePruningMethod):
                    yield module, hook._tensor_name, hook

    def _recompute_cached(self) -> Cached:
        """Sets the attributes of ``_caching_hooks`` from the present weights, and returns their values."""
        cached = {}
        for module, name, hook in self._caching_hooks():
            view = self._read.view_of(module)
            if isinstance(hook, BasePruningMethod):
                value = hook.apply_mask(view)
            elif isinstance(hook, SpectralNorm):
                value = hook.compute_weight(view, do_power_iteration=False)
            else:
                value = hook.compute_weight(view)
            cached[module, name] = value.to(getattr(module, name).dtype)
            setattr(module, name, cached[module, name])
        return cached
