import pytest
import torch

from trainer.chain.checksums import checksums

DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.int8]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [2, 1021, 5000])
def test_any_changed_or_moved_value_changes_the_checksum(dtype, size):
    generator = torch.Generator().manual_seed(size)
    tensor = (20 * torch.randn(size, generator=generator)).to(dtype)
    variants = [tensor.flip(0), tensor.roll(1), -tensor]
    for first, second in torch.randint(size, (20, 2), generator=generator).tolist():
        swapped, changed = tensor.clone(), tensor.clone()
        swapped[first], swapped[second] = tensor[second], tensor[first]
        changed[first] += 1
        variants += [swapped, changed]
    original, *others = checksums([tensor, *variants]).tolist()
    assert [other == original for other in others] == [variant.equal(tensor) for variant in variants]


def test_a_checksum_does_not_depend_on_the_memory_layout():
    matrix = torch.arange(3000.0).view(50, 60)
    pairs = [matrix.T, matrix[:1, 3], matrix[2, 2], matrix[:0], matrix > 7]
    assert checksums(pairs).equal(checksums([tensor.clone().contiguous() for tensor in pairs]))
