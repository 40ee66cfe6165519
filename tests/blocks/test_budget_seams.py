"""What the planner relies on in torch's private APIs."""

import pytest
import torch
from torch import nn

from trainer.blocks.recompute.planner import torch_internals


class Listing(torch_internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.aliases, self.backward = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(torch_internals.schema(func).name)
        self.backward.append(torch_internals.in_backward())
        self.aliases.append(torch_internals.version_alias(args[0]))
        return func(*args, **kwargs or {})


def test_a_mode_sees_both_passes_but_not_what_is_hidden():
    x = torch.ones((), requires_grad=True)
    with Listing() as mode:
        with torch_internals.without_dispatch_modes():
            x.cos()
        x.sin().backward()
    assert (mode.names[0], mode.backward[0], mode.backward[-1]) == ("aten::sin", False, True)


def test_a_version_alias_counts_changes_and_holds_no_memory():
    x = torch.ones(100)
    with Listing() as mode:
        x.sin()
    x.add_(1)
    assert torch_internals.version(mode.aliases[0]) == torch_internals.version(x) == 1
    assert mode.aliases[0].untyped_storage().nbytes() == 0


def test_autocast_can_be_lifted():
    with torch.autocast("cpu", torch.bfloat16), torch_internals.without_autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_a_fake_tensor_has_no_address():
    fake = torch_internals.fake_tensor(
        torch_internals.new_fake_mode(), torch.empty(3, device="meta"), torch.device("cpu")
    )
    assert (fake + 1).device.type == "cpu"
    with pytest.raises(RuntimeError, match="data pointer"):
        fake.data_ptr()


def test_scratch_memory_is_what_a_call_frees_again():
    scratch, result = torch_internals.scratch_bytes(lambda: torch.ones(1000).sin(), torch.device("cpu"))
    assert (scratch, len(result)) == (4000, 1000)


def test_both_ways_to_compile_are_noticed():
    layer = nn.Linear(2, 2)
    assert not torch_internals.is_compiled(layer) and torch_internals.is_compiled(
        torch.compile(layer, backend="eager")
    )
    layer.compile(backend="eager")
    assert torch_internals.is_compiled(layer)


def test_the_parts_of_a_sparse_tensor():
    assert [part.numel() for part in torch_internals.sparse_parts(torch.eye(3).to_sparse())] == [6, 3]
