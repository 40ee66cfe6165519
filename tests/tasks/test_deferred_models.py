"""Hugging Face models that are built without memory, against what plain transformers builds and loads."""

import pytest
import torch

from tasks.models.huggingface import causal_lm, classifier
from tasks.models.pretrained import Loading
from tests.tasks.language_models import PACKABLE, UNPACKABLE, build
from trainer.chain import deferred
from trainer.engine.checkpoint.deferred_state import open_safetensors

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

QUICK = ("llama", "gpt2", "mixtral")
FAMILIES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.long)
    for name in (*PACKABLE, *UNPACKABLE, "qwen2", "qwen3", "phi3", "gpt_neox", "gemma3_text", "olmo2")
]


def without_memory(builder, *arguments, **options):
    torch.manual_seed(5)
    with deferred.building():
        return builder(*arguments, loading=Loading(open_safetensors), **options)


def assert_deferred_copy(model, expected):
    size = sum(param.nbytes for param in model.parameters())
    assert sum(param.nbytes for param in model.parameters() if deferred.is_deferred(param)) > 0.95 * size
    # Tied weights are listed once.
    assert dict(model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    deferred.load([*model.parameters(), *model.buffers()])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_new_model_has_the_weights_that_the_seed_gives_in_transformers(family, tmp_path):
    build(family).config.save_pretrained(tmp_path)
    model = without_memory(causal_lm, str(tmp_path), pretrained=False)
    state = torch.get_rng_state()
    torch.manual_seed(5)
    expected = transformers.AutoModelForCausalLM.from_config(model.config)
    assert torch.equal(state, torch.get_rng_state())
    assert_deferred_copy(model, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pretrained_model_in_several_files_has_the_weights_that_transformers_loads(family, tmp_path):
    saved = build(family).bfloat16()
    saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = without_memory(causal_lm, str(tmp_path))
    assert model.generation_config.max_new_tokens == 7 and model.name_or_path == str(tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_deferred_copy(model, expected)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_new_classifier_head_is_that_of_an_ordinary_build(pretrained, name):
    model = without_memory(classifier, pretrained[name], ["a", "b", "c"])
    torch.manual_seed(5)
    assert_deferred_copy(model, classifier(pretrained[name], ["a", "b", "c"]))


def test_a_file_that_changes_before_it_is_read_is_refused(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = without_memory(causal_lm, str(tmp_path))
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(Exception, match=r"model\.safetensors was changed"):
        deferred.load(model.parameters())


@pytest.mark.parametrize(
    ("dtype", "kept", "expected"),
    [
        (None, (), torch.float32),
        (None, (torch.bfloat16,), torch.bfloat16),
        (None, (torch.float16,), torch.float32),
        ("fp16", (), torch.float16),
        ("float32", (torch.bfloat16,), torch.float32),
    ],
)
def test_the_type_is_the_one_named_or_else_a_kept_one_or_else_fp32(pretrained, dtype, kept, expected):
    model = causal_lm(pretrained["gpt2"], dtype=dtype, loading=Loading(kept_dtypes=kept))
    assert {param.dtype for param in model.parameters()} == {expected}


def test_a_new_architecture_needs_no_file_and_takes_its_sizes_from_the_data():
    sizes = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = causal_lm(None, False, sizes, vocab_size=50, context=9, eos_token_id=3).config
    assert (config.vocab_size, config.n_positions, config.eos_token_id) == (50, 9, 3)
    for changes, message in (
        ({"model_type": "lama"}, "llama"),
        ({**sizes, "n_layers": 1}, "Did you mean n_layer"),
        ({}, "model_type"),
    ):
        with pytest.raises(ValueError, match=message):
            causal_lm(None, False, changes)
