"""Replays trajectories that PaddlePaddle computed, through ChainStrategy."""

import json
import math
from pathlib import Path

import pytest
import torch

from tests.blocks.harness import Scripted, fit
from trainer.blocks import Amp, Clip, Ema, GradientMerge, Lamb, Lars

CASES = {
    f"{path.stem}/{case['name']}": case
    for path in sorted((Path(__file__).parent / "paddle_vectors").glob("*.json"))
    for case in json.loads(path.read_text())["cases"]
}
DEPARTURES = {
    "lamb/no_decay": "Paddle's LAMB turns into Adam at zero decay. Ours still adapts.",
    "ema/thres_steps": "Paddle divides by 1 − dᵗ, which is too small when d varies. We divide by 1 − ∏d.",
    "ema/thres_steps_capped": "As for ema/thres_steps.",
    "loss_scaling/momentum_coasts": "Paddle's momentum moves the weights on an overflow. We skip the step.",
}


def tensors(case, flat):
    return {name: torch.tensor(values).view(case["params"][name]["shape"]) for name, values in flat.items()}


def assert_matches(got, want):
    for name in want:
        assert ((got[name] - want[name]).abs() <= 2e-5 * want[name].abs().clamp_min(1)).all(), name


def build_optimizer(hyper, model):
    spec, groups = hyper["optimizer"], []
    for name, param in model.named_parameters():
        group = {"params": [param], "multiplier": hyper.get("lr_multipliers", {}).get(name, 1.0)}
        if penalty := hyper.get("param_regularization", {}).get(name, hyper.get("regularization")):
            group["weight_decay" if penalty["type"] == "l2" else "l1"] = penalty["coeff"]
        if name in spec.get("no_decay", ()):
            group["weight_decay"] = 0.0
        groups.append(group)
    if spec["type"] in ("sgd", "momentum"):
        return torch.optim.SGD(groups, momentum=spec.get("momentum", 0), nesterov=spec.get("nesterov", False))
    adam = {"betas": (spec["beta1"], spec["beta2"]), "eps": spec["epsilon"]}
    if spec["type"] == "adamw":
        return torch.optim.AdamW(groups, weight_decay=spec["weight_decay"], **adam)
    return torch.optim.Adam(groups, **adam)


def build_blocks(case):
    hyper, names = case["hyper"], case["params"]
    if lamb := hyper.get("lamb", hyper["optimizer"] if hyper["optimizer"]["type"] == "lamb" else None):
        # Fleet's entries are suffixes here, and it ignores one that matches nothing.
        suffixes = [end for end in lamb["exclude_from_weight_decay"] if any(n.endswith(end) for n in names)]
        yield Lamb(
            weight_decay=lamb["lamb_weight_decay"],
            exclude_from_weight_decay=suffixes,
            always_adapt=lamb.get("always_adapt", False),
        )
    if lars := hyper.get("lars"):
        yield Lars(
            coeff=lars["lars_coeff"],
            weight_decay=lars["lars_weight_decay"],
            epsilon=lars["epsilon"],
            exclude_from_weight_decay=[f"**{part}**" for part in lars["exclude_from_weight_decay"]],
        )
    if clip := hyper.get("clip"):
        yield Clip(by=clip["type"], max=clip["max"])
    for key, cls, extra in (
        ("amp", Amp, {"dtype": "fp16"}),
        ("ema", Ema, {}),
        ("gradient_merge", GradientMerge, {}),
    ):
        if key in hyper:
            yield cls(**hyper[key], **extra)


class Replay(Scripted):
    def __init__(self, case, steps):
        initial = tensors(case, {name: param["init"] for name, param in case["params"].items()})
        super().__init__(initial, lambda model: build_optimizer(case["hyper"], model))
        self.steps, self.scales = steps, []

    def on_train_batch_start(self, batch, index):
        if index == len(self.steps):
            return -1
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.steps[index]["lr"] * group["multiplier"]
        # Paddle takes this counter from its caller, and one case lets it jump. Ours counts the updates.
        if self.steps[index].get("thres_steps", index) != index:
            ema = self.trainer.strategy.chain.runtimes["ema"]
            ema.load_state_dict(ema.state_dict() | {"counts": [self.steps[index]["thres_steps"]]})
        return None

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.scales.append(self.trainer.strategy.chain.metrics().get("loss_scale", 1))


def replay(case, blocks=None, steps=None):
    steps = steps or case["steps"]
    batches = [tensors(case, step["grads"]) for step in steps]
    for batch, step in zip(batches, steps, strict=True):
        if step.get("overflow"):
            batch["fc.weight"][0, 0] = math.inf
    task = Replay(case, steps)
    # Paddle's run can stop inside a window. We apply a window that ends an epoch, so this epoch goes on.
    batches.append(batches[0])
    fit(task, batches, list(build_blocks(case)) if blocks is None else blocks, [{}], val_check_interval=1)
    del task.evaluated[len(steps) :]
    assert len(task.history) == len(task.evaluated) == len(steps)
    return task


def test_every_case_is_here():
    assert len(CASES) == 40
    assert all(CASES[name]["quirk"] for name in DEPARTURES)


@pytest.mark.parametrize("name", [name for name in CASES if name not in DEPARTURES])
def test_case(name):
    case = CASES[name]
    task = replay(case)
    for step, live, evaluated, scale in zip(
        case["steps"], task.history, task.evaluated, task.scales, strict=True
    ):
        expect = step["expect"]
        assert_matches(live, tensors(case, expect["params"]))
        assert_matches(evaluated, tensors(case, expect.get("ema_applied", expect["params"])))
        assert scale == pytest.approx(expect.get("loss_scale", 1), rel=2e-5)


def test_lamb_without_decay_adapts_and_excluding_everything_gives_paddles_result():
    case = CASES["lamb/no_decay"]
    want = tensors(case, case["steps"][-1]["expect"]["params"])
    assert_matches(replay(case, [Lamb(exclude_from_weight_decay="*")]).history[-1], want)
    adapted = replay(case).history[-1]
    assert (adapted["fc.weight"] - want["fc.weight"]).abs().max() > 1e-3
    assert_matches(adapted, replay(case, [Lamb(weight_decay=1e-12)]).history[-1])


@pytest.mark.parametrize("name", ["ema/thres_steps", "ema/thres_steps_capped"])
def test_a_warming_average_is_paddles_shadow_over_the_exact_divisor(name):
    case, product = CASES[name], 1.0
    task = replay(case)
    for step, live, evaluated in zip(case["steps"], task.history, task.evaluated, strict=True):
        product *= step["expect"]["ema_decay"]
        assert_matches(live, tensors(case, step["expect"]["params"]))
        shadow = {key: value * (1 - product) for key, value in evaluated.items()}
        assert_matches(shadow, tensors(case, step["expect"]["ema_raw"]))


def test_an_overflow_under_momentum_is_as_if_the_step_had_not_been():
    case = CASES["loss_scaling/momentum_coasts"]
    task = replay(case)
    assert task.scales == pytest.approx([step["expect"]["loss_scale"] for step in case["steps"]], rel=2e-5)
    first = next(index for index, step in enumerate(case["steps"]) if step["overflow"])
    assert_matches(task.history[first], tensors(case, case["steps"][first - 1]["expect"]["params"]))
    clean = replay(case, [], [step for step in case["steps"] if not step["overflow"]])
    assert_matches(task.history[-1], clean.history[-1])
