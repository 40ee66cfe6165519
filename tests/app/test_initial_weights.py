"""``init_from`` with the files that other programs write."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from trainer.app.build.init_from import load_initial_weights
from trainer.chain import Refused


def test_a_folder_of_several_safetensors_files_loads_by_its_index(tmp_path):
    saved, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    files = {"weight": "model-00001-of-00002.safetensors", "bias": "model-00002-of-00002.safetensors"}
    for key, name in files.items():
        save_file({key: saved.state_dict()[key]}, tmp_path / name)
    save_file({"bias": torch.zeros(2)}, tmp_path / "other.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    load_initial_weights(fresh, str(tmp_path))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    (tmp_path / files["bias"]).unlink()
    with pytest.raises(Refused, match=files["bias"]):
        load_initial_weights(fresh, str(tmp_path))


def test_the_suffix_does_not_matter_and_a_cut_file_is_refused(tmp_path):
    saved, fresh, path = nn.Linear(3, 2), nn.Linear(3, 2), tmp_path / "weights.bin"
    save_file(saved.state_dict(), path)
    load_initial_weights(fresh, str(path))
    assert torch.equal(fresh.weight, saved.weight)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(Refused, match="cut short"):
        load_initial_weights(fresh, str(path))


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"), [("gpt_neox", {}), ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 3})]
)
def test_tensors_that_transformers_saves_under_other_names_all_load(tmp_path, family, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

    def task(vocab_size):
        config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **sizes, **options)
        return nn.ModuleDict({"model": transformers.AutoModelForCausalLM.from_config(config)})

    saved, fresh, wider = task(20), task(20), task(24)
    saved.model.save_pretrained(tmp_path)
    random_state = torch.get_rng_state()
    load_initial_weights(fresh, str(tmp_path))
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
    head = wider.model.lm_head.weight.clone()
    load_initial_weights(wider, str(tmp_path))
    assert torch.equal(wider.model.lm_head.weight, head)
    layers = [each.model.base_model.layers.state_dict() for each in (wider, saved)]
    torch.testing.assert_close(*layers, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
