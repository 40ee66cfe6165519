"""The singular vectors that spectral norm keeps for its power iteration: torch's, and a user's own."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from trainer.blocks._common.derived.values import Reader, has_unit_length, write
from trainer.chain.distributed.group import Ranks

_ITERATIONS_PER_CHECK, _MOST_CHECKS, _TOLERANCE = 20, 50, 1e-5
# The fraction of the largest singular value that a vector must reach to count as its estimate. A random
# vector reaches half of it in a square matrix.
_MIN_FRACTION = 0.8

Source = Callable[[], Tensor]


@dataclass(frozen=True)
class SingularVectors:
    """The buffers that estimate a weight's first left and right singular vector. One may be missing."""

    source: Source
    """Gives the weight that is normalized."""
    dim: int
    """The weight's dimension that becomes the matrix's rows."""
    left: Tensor | None
    right: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return [vector for vector in (self.left, self.right) if vector is not None]

    def is_intact(self, read: Reader) -> bool:
        """Whether the vectors still have unit length."""
        values = [read(vector).flatten() for vector in self.tensors]
        return all(map(has_unit_length, values))

    def fit(self, weight: Tensor) -> None:
        """Sets the vectors to those of ``weight``."""
        _, left, right = _largest_singular(_as_matrix(weight, self.dim))
        for vector, value in ((self.left, left), (self.right, right)):
            if vector is not None:
                write(vector, value)


def _as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def _largest_singular(matrix: Tensor) -> tuple[float, Tensor, Tensor]:
    """Returns the largest singular value and its vectors, by power iteration from a fixed start."""
    generator = torch.Generator().manual_seed(0)
    left = torch.randn(len(matrix), generator=generator, device="cpu").to(matrix)
    value = 0.0
    for _ in range(_MOST_CHECKS):
        for _ in range(_ITERATIONS_PER_CHECK):
            right = normalize(torch.mv(matrix.mH, left), dim=0)
            product = torch.mv(matrix, right)
            left = normalize(product, dim=0)
        before = value
        value = float(torch.linalg.vector_norm(product))
        if not value - before > _TOLERANCE * value:
            break
    return value, left, right


def torch_singular_vectors(root: nn.Module, read: Reader) -> Iterator[SingularVectors]:
    """Yields those of ``parametrizations.spectral_norm``, and of the older ``nn.utils.spectral_norm``."""
    for module in root.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                source = partial(getattr, read.view_of(module), f"{hook.name}_orig")
                left, right = (getattr(module, f"{hook.name}_{side}") for side in "uv")
                yield SingularVectors(source, hook.dim, left, right)
        if isinstance(module, ParametrizationList):
            for index, step in enumerate(module):
                if isinstance(step, _SpectralNorm) and hasattr(step, "_u"):
                    yield SingularVectors(partial(_input_of, module, index, read), step.dim, step._u, step._v)


def _input_of(steps: ParametrizationList, index: int, read: Reader) -> Tensor:
    """Returns the input of the parametrization at ``index`` in evaluation."""
    names = ["original"] if steps.is_tensor else [f"original{number}" for number in range(steps.ntensors)]
    inputs = tuple(read(getattr(steps, name)) for name in names)
    for step in itertools.islice(steps, index):
        tensors = {name: read(tensor) for name, tensor in (*step.named_parameters(), *step.named_buffers())}
        modes = {part: part.training for part in step.modules()}
        try:
            inputs = (torch.func.functional_call(step.eval(), tensors, inputs),)
        finally:
            for part, mode in modes.items():
                part.training = mode
    return inputs[0]


def custom_singular_vectors(
    root: nn.Module, unit_vectors: Mapping[nn.Module, Sequence[Tensor]], read: Reader, ranks: Ranks
) -> Iterator[SingularVectors]:
    """Yields the unit vectors that estimate the largest singular value of a weight of their module."""
    options, fractions = [], []
    for owner, vectors in unit_vectors.items():
        for source in _sources(root, owner, read):
            weight = source()
            if weight.ndim < 2:
                continue
            # A transposed convolution has its outputs along the second dimension.
            row_dims = (0, 1) if weight.ndim > 2 else (0,)
            for dim in row_dims:
                for left, right, fraction in _pairings(_as_matrix(weight, dim), vectors, read):
                    options.append(SingularVectors(source, dim, left, right))
                    fractions.append(fraction)
    if not options:
        return
    scored = zip(options, ranks.all_reduce_numbers(fractions, "min"), strict=True)
    taken: set[int] = set()
    for option, fraction in sorted(scored, key=lambda pair: (len(pair[0].tensors), pair[1]), reverse=True):
        parts = {id(option.source), *map(id, option.tensors)}
        if fraction >= _MIN_FRACTION and not parts & taken:
            taken |= parts
            yield option


def _sources(root: nn.Module, owner: nn.Module, read: Reader) -> list[Source]:
    """Returns a function for each weight that the vectors of ``owner`` may belong to."""
    for module in root.modules():
        if isinstance(module, ParametrizationList) and owner in list(module):
            return [partial(_input_of, module, list(module).index(owner), read)]
    weights = [param for param in owner.parameters() if param.ndim > 1]
    if not weights:
        # A module that only runs the power iteration gets its parent's weight as an argument.
        # `in` would compare with ==, which a torchmetrics Metric always passes.
        parents = (module for module in root.modules() if any(child is owner for child in module.children()))
        weights = [param for parent in parents for param in parent.parameters() if param.ndim > 1]
    return [partial(read, weight) for weight in weights]


def _pairings(
    matrix: Tensor, vectors: Sequence[Tensor], read: Reader
) -> Iterator[tuple[Tensor | None, Tensor | None, float]]:
    """Yields each left and right vector that fit by size, with the fraction of the norm that they reach."""
    lefts, rights = ([vector for vector in vectors if vector.numel() == size] for size in matrix.shape)
    if not lefts and not rights:
        return
    largest = _largest_singular(matrix)[0] or 1.0
    values = {vector: read(vector).flatten().to(matrix) for vector in (*lefts, *rights)}
    for right in rights:
        yield None, right, float(torch.linalg.vector_norm(matrix @ values[right])) / largest
    for left in lefts:
        product = matrix.mH @ values[left]
        yield left, None, float(torch.linalg.vector_norm(product)) / largest
        for right in rights:
            if right is not left:
                yield left, right, float(torch.vdot(product, values[right]).real) / largest
