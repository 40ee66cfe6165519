import pytest
from torch import nn

from trainer import Refused
from trainer.chain.patterns import compile_glob, select_modules, select_tensors


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("bias", "model.fc.bias", True),
        ("bias", "model.fc.in_proj_bias", False),
        ("*bias", "model.fc.in_proj_bias", True),
        ("norm.weight", "model.norm.weight", True),
        ("norm.weight", "model.mlp_norm.weight", False),
        ("a.b", "aXb", False),
        ("blocks.*", "model.blocks.10", True),
        ("blocks.*.weight", "blocks.0.fc.weight", False),
        ("blocks.**.weight", "blocks.0.fc.weight", True),
        ("blocks.1", "blocks.10", False),
        ("blocks.?", "blocks.10", False),
        ("blocks?0", "blocks.0", False),
        ("blocks.[0-3]", "blocks.2", True),
        ("blocks.[!0-3]", "blocks.2", False),
        ("blocks.[!0-3]", "blocks.4", True),
        ("a[!b]c", "a.c", False),
        ("[9-0]", "5", False),
        ("(a|b)", "a", False),
        ("", "a", False),
    ],
)
def test_globs(pattern, name, matches):
    assert bool(compile_glob(pattern).fullmatch(name)) == matches


class OwnNorm(nn.LayerNorm): ...


def model():
    root = nn.ModuleDict({"embed": nn.Embedding(4, 4), "head": nn.Linear(4, 4), "act": nn.ReLU()})
    root["blocks"] = nn.ModuleList([nn.Sequential(OwnNorm(4)), nn.BatchNorm1d(4, affine=False)])
    root.head.weight = root.embed.weight
    return root


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("bias", "head.bias blocks.0.0.bias"),
        ("LayerNorm", "blocks.0.0.weight blocks.0.0.bias"),
        ("blocks.*", "blocks.0.0.weight blocks.0.0.bias"),
        ("head.weight", "head.weight embed.weight"),
        ("Embedding", "head.weight embed.weight"),
    ],
)
def test_tensors_match_by_name_module_class_or_tie(pattern, names):
    assert select_tensors(model(), [pattern], "key") == set(names.split())


def test_buffers_match_only_when_asked_for():
    assert select_tensors(model(), ["running_*"], "key", buffers=True) == {
        "blocks.1.running_mean",
        "blocks.1.running_var",
    }
    with pytest.raises(Refused, match="matches no parameter"):
        select_tensors(model(), ["running_*"], "key")


def test_modules_come_once_and_in_the_models_order():
    root = model()
    root["again"] = root.head
    assert list(select_modules(root, ["blocks.*", "again", "ReLU", "act"], "key")) == [
        "head",
        "act",
        "blocks.0",
        "blocks.1",
    ]


def test_every_pattern_that_matches_nothing_is_refused_with_the_nearest_name():
    with pytest.raises(Refused) as refusal:
        select_tensors(model(), ["bias", "baias", "layernorm_", "act"], "strategy.x.y")
    assert len(refusal.value.problems) == 3
    assert refusal.value.problems[0].startswith(
        "strategy.x.y: 'baias' matches no parameter. Did you mean bias"
    )
    with pytest.raises(Refused, match="Did you mean LayerNorm"):
        select_modules(model(), ["layernorm"], "key")
