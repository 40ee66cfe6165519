"""``init_from`` beside a block that converts the model."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.engine.test_conversion import Scale
from trainer.app.build.init_from import load_initial_weights
from trainer.chain import Block, Phase, Refused
from trainer.chain.conversion import convert


class Double(Block):
    """Reads the weights as it converts, and comes before Scale."""

    claims = (Phase.MODULE,)

    def convert(self, module):
        module.first.weight.data *= 2


def model(*blocks):
    module = nn.ModuleDict({"first": nn.Linear(3, 2), "last": nn.Linear(2, 1)})
    convert(module, blocks, seed=1)
    return module


def checkpoint_of(module, path, converted_by):
    torch.save({"state_dict": module.state_dict(), "chain": {"converted_by": converted_by}}, path)
    return str(path)


def test_plain_weights_load_before_the_conversion(tmp_path, caplog):
    saved, fresh, blocks = model(), model(), [Scale(), Double()]
    load_initial_weights(fresh, checkpoint_of(saved, tmp_path / "a.ckpt", []), blocks)
    convert(fresh, blocks)
    assert torch.equal(fresh.first.base.weight, 2 * saved.first.weight)
    assert "left as initialised" not in caplog.text


def test_a_converted_model_in_a_safetensors_file_is_known_by_its_names(tmp_path, caplog):
    saved, fresh = model(Scale()), model()
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    load_initial_weights(fresh, str(tmp_path), [Scale()])
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert "unexpected" not in caplog.text


def test_a_conversion_is_not_applied_to_the_weights_twice(tmp_path):
    saved, fresh, blocks = model(Double()), model(), [Scale(), Double()]
    load_initial_weights(fresh, checkpoint_of(saved, tmp_path / "a.ckpt", ["double"]), blocks)
    convert(fresh, blocks)
    assert torch.equal(fresh.first.base.weight, saved.first.weight)


@pytest.mark.parametrize(
    ("blocks", "words"),
    [([], "strategy.scale.*first.scale"), ([Scale(), Double()], "strategy.double.*before strategy.scale")],
)
def test_conversions_that_cannot_be_repeated_are_refused(tmp_path, blocks, words):
    with pytest.raises(Refused, match=words):
        load_initial_weights(model(), checkpoint_of(model(Scale()), tmp_path / "a.ckpt", ["scale"]), blocks)


SHIFT = """
import torch
from trainer.chain import Block, Phase

class Shift(Block):
    claims = (Phase.MODULE,)

    def convert(self, module):
        module.model.last = torch.nn.Sequential(module.model.last, torch.nn.Linear(1, 1))
"""


def test_a_run_starts_from_every_weight_of_a_converted_run(project):
    project.write("shift.py", SHIFT)
    keys = ["+strategy.shift._target_=shift.Shift", "trainer.max_steps=2"]
    project.toy("first", *keys)
    project.toy("second", *keys, "init_from=first", "optimizer.lr=0", "seed=1")
    first, second = (project.checkpoint(name)["state_dict"] for name in ("first", "second"))
    assert "model.last.1.weight" in second
    torch.testing.assert_close(second, first, rtol=0, atol=0)
