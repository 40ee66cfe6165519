"""layer_decay gives each depth the learning rate of BEiT's formula."""

import pytest
from torch import nn

from trainer.chain import Refused
from trainer.engine.layer_decay import layer_depths, split_by_depth
from trainer.engine.param_groups import ParamGroup, build_groups


def scales(model, depths, *rules):
    groups = split_by_depth(model, build_groups(model, [ParamGroup(**rule) for rule in rules]), 0.5, depths)
    names = {param: name for name, param in model.named_parameters()}
    return {names[param]: group["lr_scale"] for group in groups for param in group["params"]}


def test_depths_multiply_with_param_groups_and_hold_for_added_parameters():
    layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(2))
    parts = {"head": nn.Linear(4, 2), "tokens": nn.Embedding(3, 4), "layers": layers, "norm": nn.LayerNorm(4)}
    model = nn.ModuleDict(parts)
    depths = layer_depths(model)
    model.tokens.adapter, layers[0].adapter = nn.Linear(1, 1), nn.Linear(1, 1)
    expected = {"head": 1, "norm": 1, "layers.1": 0.5, "layers.0": 0.25, "tokens": 0.125}
    found = scales(model, depths, {"match": ["bias"], "lr_scale": 3})
    assert found == {
        name: next(scale for start, scale in expected.items() if name.startswith(start))
        * (3 if name.endswith(".bias") else 1)
        for name, _ in model.named_parameters()
    }


def test_a_model_without_layers_is_refused():
    with pytest.raises(Refused, match="layer_decay: the model repeats no layer"):
        scales(model := nn.Linear(2, 2), layer_depths(model))
