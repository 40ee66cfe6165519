"""diloco on real ranks, against plain loops in one process."""

import copy

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.blocks.harness import Task, adamw, assert_same, fit, mlp, regression_batches, snapshot
from tests.device.training import CPU, trainer_on
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import DiLoCo, Ema, LocalSgd, Sharding
from trainer.blocks.diloco.transfer import decode, encode
from trainer.chain import Context, resolve
from trainer.chain.costs import Costs

STEPS, WIDTH = 8, 64
WHOLE, STREAMING = DiLoCo(k_steps=4), DiLoCo(k_steps=4, fragments=2, delay=2, outer_lr=0.5)
CHAINS = {
    "whole": [WHOLE],
    "streaming": [STREAMING],
    "8": [DiLoCo(k_steps=2, bits=8)],
    "4": [DiLoCo(k_steps=2, bits=4)],
    "32": [DiLoCo(k_steps=2)],
    "plain mean": [DiLoCo(k_steps=2, outer_lr=1, outer_momentum=0)],
    "localsgd": [LocalSgd(k_steps=2, begin_step=0)],
}


def by_hand(islands, fragments, k, delay, outer_lr):
    """Each island has its AdamW, and torch's Nesterov SGD takes the outer step."""
    shared = mlp(WIDTH)
    models = [copy.deepcopy(shared) for _ in islands]
    inner = [adamw()(model) for model in models]
    outer = torch.optim.SGD(shared.parameters(), outer_lr, 0.9, nesterov=True)
    in_transit = {}
    for step in range(1, STEPS + 1):
        for model, optimizer, ranks in zip(models, inner, islands, strict=True):
            optimizer.zero_grad()
            for member in ranks:
                inputs, targets = regression_batches(STEPS, width=WIDTH, seed=100 + member)[step - 1]
                ((model(inputs) - targets).square().mean() / len(ranks)).backward()
            optimizer.step()
        if step % k in fragments:
            names = [name for name, _ in shared.named_parameters() if name.startswith(fragments[step % k])]
            in_transit[step + delay] = {
                n: [m.get_parameter(n).detach().clone() for m in models] for n in names
            }
        outer.zero_grad()
        arrived = in_transit.pop(step, {})
        for name, sent in arrived.items():
            shared.get_parameter(name).grad = shared.get_parameter(name).detach() - sum(sent) / len(sent)
        outer.step()
        for name, sent in arrived.items():
            for model, then in zip(models, sent, strict=True):
                param = model.get_parameter(name)
                param.data = shared.get_parameter(name).data + (param.data - then)
    return {name: sum(m.state_dict()[name] for m in models) / len(models) for name in shared.state_dict()}


def run(blocks):
    task, sent = Task(mlp(WIDTH), adamw()), []
    task.on_train_batch_end = lambda *_: sent.append(task.trainer.strategy.world.bytes_sent)
    fit(task, regression_batches(STEPS, width=WIDTH), blocks, [0])
    return {"weights": snapshot(task.model), "evaluated": task.evaluated[-1], "sent": sent}


def run_all():
    return {name: run(blocks) for name, blocks in CHAINS.items()}


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, run_all)


def test_the_outer_step_follows_the_formula_whole_and_in_delayed_fragments(results):
    wanted = {
        "whole": by_hand([[0], [1]], {0: ""}, 4, 0, 0.7),
        "streaming": by_hand([[0], [1]], {2: "0.", 0: "3."}, 4, 2, 0.5),
        "plain mean": results[0]["localsgd"]["weights"],
    }
    for name, want in wanted.items():
        torch.testing.assert_close(results[0][name]["weights"], want, atol=1e-5, rtol=0)
        assert_same(results[1][name]["weights"], results[0][name]["weights"])
        assert_same(results[0][name]["evaluated"], results[0][name]["weights"])


@pytest.mark.parametrize("name", ["32", "8", "4", "streaming"])
def test_the_traffic_is_the_forecast_and_few_bits_stay_close(results, name):
    (block,), sent = CHAINS[name], results[0][name]["sent"]
    costs = Costs(2, [(param.numel(), 4) for param in mlp(WIDTH).parameters()], 0, 2, partners=1)
    block.forecast(costs)
    for finish in costs.at_end:
        finish()
    assert sent[-1] - sent[0] == pytest.approx(STEPS * costs.sent_per_step)
    assert sent[2] == sent[1] > sent[0]
    if block.bits < 32:
        start, got, want = mlp(WIDTH).state_dict(), results[0][name]["weights"], results[0]["32"]["weights"]
        error = (got["0.weight"] - want["0.weight"]).norm() / (want["0.weight"] - start["0.weight"]).norm()
        assert 0 < error < {8: 0.02, 4: 0.15}[block.bits]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_value_is_rounded_by_at_most_half_a_level(bits):
    generator = torch.Generator().manual_seed(bits)
    blocks = torch.randn(40, 64, generator=generator) * torch.logspace(-30, 30, 40)[:, None]
    blocks[3] = 0
    message = encode(blocks.flatten(), bits)
    assert message.nbytes == 40 * (8 * bits + 2)
    level = blocks.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((decode(message, bits).view(40, 64) - blocks).abs() <= 0.51 * level).all()


def test_error_feedback_delivers_changes_below_one_level():
    from tests.blocks.harness import Scripted, sgd

    grad = torch.tensor([1.0] + [0.01] * 63)
    task = Scripted({"w": torch.zeros(64)}, sgd(lr=1, momentum=0))
    fit(task, [{"w": grad}] * 50, [DiLoCo(k_steps=1, bits=4, outer_lr=1, outer_momentum=0)])
    assert not task.history[0]["w"][1:].any()
    torch.testing.assert_close(task.history[-1]["w"], -50 * grad, atol=0.08, rtol=0)


def resumed_at_each_step(blocks, folder, steps):
    def train(path=None, **options):
        task = Task(mlp(WIDTH), adamw())
        samples = torch.randn(2, 128, WIDTH, generator=torch.Generator().manual_seed(1))
        trainer = trainer_on([CPU] * torch.distributed.get_world_size(), blocks, max_steps=STEPS, **options)
        trainer.fit(task, DataLoader(TensorDataset(*samples), 4), ckpt_path=path)
        return snapshot(task.model)

    whole = train()
    assert_same(
        train(callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)]), whole
    )
    for step in steps:
        assert_same(train(folder / f"step={step}.ckpt"), whole)
    return whole


QUANTIZED = {"k_steps": 4, "fragments": 2, "delay": 3, "bits": 4}


def test_a_resume_is_exact_at_any_step_with_transfers_in_transit(tmp_path):
    assert_same(*on_ranks(2, resumed_at_each_step, [DiLoCo(**QUANTIZED), Ema()], tmp_path, range(1, 6)))


INSIDE = {"ddp": [], "states": [Sharding(stage=1)], "weights": [Sharding()]}


def islands_of_two(folder):
    streaming = DiLoCo(k_steps=4, fragments=2, delay=2, outer_lr=0.5, island_size=2)
    for name, inside in INSIDE.items():
        resumed_at_each_step([DiLoCo(**QUANTIZED, island_size=2), *inside], folder / name, [4])
    return {name: run([streaming, *inside])["weights"] for name, inside in INSIDE.items()}


@pytest.mark.long
def test_islands_run_ddp_or_sharding_and_resume_in_one_process(tmp_path):
    want = by_hand([[0, 1], [2, 3]], {2: "0.", 0: "3."}, 4, 2, 0.5)
    for weights in on_ranks(4, islands_of_two, tmp_path):
        torch.testing.assert_close(weights, dict.fromkeys(INSIDE, want), atol=2e-5, rtol=0)
    trainer = trainer_on([CPU], [DiLoCo(**QUANTIZED)], max_steps=STEPS)
    rows = TensorDataset(*torch.ones(2, 128, WIDTH))
    trainer.strategy.allow_changed_data = True
    trainer.fit(Task(mlp(WIDTH), adamw()), DataLoader(rows, 4), ckpt_path=tmp_path / "weights/step=4.ckpt")
    assert trainer.strategy.chain.metrics() == {"diloco_outer_steps": 2}


def test_settings_that_cannot_work_are_refused():
    for settings, words in (({"fragments": 5}, "staggered"), ({"delay": 4}, "below k_steps")):
        with pytest.raises(Refused, match=words):
            DiLoCo(k_steps=4, **settings)
    assert not resolve([DiLoCo(island_size=8), Sharding()], Context(world_size=32)).problems
    assert "multiple of 8" in resolve([DiLoCo(island_size=8)], Context(world_size=12)).problems[0]
    assert "sizes 4 and 8" in resolve([DiLoCo(island_size=8), Sharding(degree=4)]).problems[0]
    assert "one replica" in resolve([DiLoCo(), Sharding()]).problems[0]
