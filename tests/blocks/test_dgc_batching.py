"""dgc updates tensors of one shape together: with far fewer operations, and with each tensor's own bits."""

import io
import pickle

import pytest
import torch
from torch import nn

from tests.blocks.harness import Scripted, adamw, assert_same, fit, random_tensors, rank, sgd
from tests.blocks.test_dispatch import Dispatched
from tests.processes import on_ranks
from trainer.blocks import Dgc, Lamb
from trainer.blocks.dgc import exchange, tables
from trainer.blocks.dgc.selection import top_k_indices
from trainer.chain import Site, Step
from trainer.chain.distributed.group import Ranks


def started(shapes, device, rule):
    model = nn.ParameterList(torch.ones(shape, device=device) for shape in shapes)
    site = Site(model, torch.device(device), Ranks(), dict(model.named_parameters()))
    optimizer = sgd()(model) if rule == "sgd" else adamw()(model)
    if rule == "lamb":
        optimizer = Lamb().start(site).replace_optimizer(optimizer)
    runtime, step = Dgc().start(site), Step(optimizer, 0, site.weights)

    @torch.no_grad()
    def update():
        for param in model:
            param.grad = torch.randn_like(param)
        with Dispatched() as counted:
            runtime.exchange(step)
            runtime.before_update(step)
        return counted

    return runtime, update


@pytest.mark.parametrize(("device", "width", "words"), [("meta", 768, 50257), ("cpu", 128, 256)])
@pytest.mark.parametrize("rule", ["sgd", "adamw", "lamb"])
def test_the_fifty_matrices_of_gpt2_take_under_400_operations_and_no_read(
    monkeypatch, rule, device, width, words
):
    # Meta tensors stand for a GPU's here, and not for another pipeline stage's, which dgc leaves out.
    monkeypatch.setattr(torch.Tensor, "is_meta", False, raising=False)
    layer = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    _, update = started([(words, width), (1024, width), *layer * 12], device, rule)
    update()
    counted = update()
    assert 0 < counted.calls.total() < 400
    assert counted.calls["topk"] <= 3 * 6
    assert counted.reads == 0


@pytest.mark.parametrize(
    ("size", "k"), [(1000, 300), (4099, 5), (16384, 16), (120_400, 1204), (131_072, 1311)]
)
def test_a_row_selects_the_same_ties_alone_and_among_others(size, k):
    values = torch.randn(3, size, generator=torch.Generator().manual_seed(size)).round()
    for row, indices in zip(values, top_k_indices(values, k), strict=True):
        assert_same(indices, top_k_indices(row, k))
        assert len(indices.unique()) == k
        assert_same(row[indices].abs().sort().values, row.abs().sort().values[-k:])


SHAPES = {f"w{n}": [(33, 41), (8, 6, 5, 5)][n % 2] for n in range(8)}


def train(optimizer, others):
    """With ties, with gradients that are missing on one rank or on all, and with mixed types and layouts."""
    task = Scripted(random_tensors(SHAPES, 0), optimizer)
    task.model.w0.data = task.model.w0.data.bfloat16()
    task.model.w3.data = task.model.w3.data.to(memory_format=torch.channels_last)
    batches = [random_tensors(SHAPES, 10 * rank() + step) for step in range(5)]
    batches = [{name: grad.round() for name, grad in batch.items()} for batch in batches]
    del batches[1]["w2"], batches[3]["w4"], batches[2][f"w{rank() + 5}"]
    dgc = Dgc(sparsity=[0.5, 0.9, 0.99], rampup_step=3, rampup_begin_step=1, min_numel=200)
    runtime = fit(task, batches, [dgc, *others]).strategy.chain.runtimes["dgc"]
    return len(runtime.tables), (task.history, runtime.rank_state_dict())


def together_and_alone():
    rules = [(sgd(weight_decay=0.1), []), (adamw(), []), (adamw(), [Lamb(exclude_from_weight_decay="w4")])]
    together = [train(*rule) for rule in rules]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_MOST_VALUES", 1)
        return together, [train(*rule) for rule in rules]


def test_a_tensors_bits_do_not_depend_on_its_table():
    for together, alone in on_ranks(3, together_and_alone):
        for (few, batched), (many, single) in zip(together, alone, strict=True):
            assert few < many == len(SHAPES)
            assert_same(batched, single)


@pytest.mark.parametrize("count", [1, 3])
def test_a_gpus_sparse_addition_equals_a_plain_loop(monkeypatch, count):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(4, 5, generator=generator) for _ in range(count)]
    indices = torch.randint(20, (count, 30), generator=generator)
    changes = torch.randn(count, 30, generator=generator)
    expected = [param.clone() for param in params]
    for param, where, what in zip(expected, indices, changes, strict=True):
        for index, value in zip(where, what, strict=True):
            param.view(-1)[index] += value
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    with Dispatched() as counted:
        exchange._add_sparse_rows(params, indices, changes)
    # index_add_ is atomic on a GPU, so its sums would differ between ranks.
    assert (counted.calls["index_put_"], counted.calls["index_add_"]) == (1, 0)
    assert_same(params, expected)


def test_saving_one_tensors_state_does_not_write_its_whole_table():
    runtime, update = started([(128, 128)] * 6, "cpu", "sgd")
    update()
    memory, file = runtime.rank_state_dict()["3"], io.BytesIO()
    torch.save(memory, file)
    assert max(file.tell(), len(pickle.dumps(memory))) < 1.1 * 2 * 4 * 128 * 128
    assert_same(torch.load(io.BytesIO(file.getvalue())), runtime.memories["3"])
    assert memory["residual"].data_ptr() == runtime.memories["3"]["residual"].data_ptr()


@pytest.mark.parametrize(
    ("device", "hosts", "warns"), [("cuda", "aa", True), ("cuda", "ab", False), ("cpu", "aa", False)]
)
def test_it_warns_on_the_gpus_of_one_node(caplog, monkeypatch, device, hosts, warns):
    model = nn.Linear(128, 128)
    site = Site(model, torch.device(device), Ranks(0, 2), dict(model.named_parameters()))
    monkeypatch.setattr(site.ranks, "all_gather_object", lambda _: list(hosts))
    Dgc().start(site).attach([sgd()(model)])
    assert ("GPUs of one node" in caplog.text) == warns
