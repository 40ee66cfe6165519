"""Generation with a key-value cache gives the tokens of generation without one, and computes each once."""

import pytest
import torch

from tasks.generation import generate
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT, KeyValueCache

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
FAMILIES = {
    "gpt2": {"n_head": 2},
    "llama": ATTENTION,
    "mistral": {**ATTENTION, "sliding_window": 4},
    "mamba": {},
}


def build(family):
    if family == "gpt":
        return GPT(50, 16, layers=2, width=16, heads=2, dropout=0.5)
    transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.repetition_penalty = 5.0
    return model.train()


@pytest.mark.parametrize("family", ["gpt", *FAMILIES])
def test_the_cache_changes_no_token_and_computes_each_once(family):
    task, lengths = LanguageModel(build(family)), []
    embedding = next(module for module in task.modules() if isinstance(module, torch.nn.Embedding))
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    for temperature in (0.0, 2.0):
        torch.manual_seed(1)
        plain = generate(task, [3, 4, 5], 16, temperature, 16, use_cache=False)
        torch.manual_seed(1)
        lengths.clear()
        assert generate(task, [3, 4, 5], 16, temperature, 16) == plain
        # The last two tokens come after the context is full.
        assert lengths == [3, *[1] * 13, 16, 16]
    for stop in (plain[0], plain[6], plain[15]):
        torch.manual_seed(1)
        assert generate(task, [3, 4, 5], 16, 2.0, 16, stop=[stop]) == plain[: plain.index(stop)]
    assert task.model.training


@pytest.mark.parametrize("rotary", [True, False])
def test_a_cached_gpt_gives_the_logits_of_the_whole_text(rotary):
    model, tokens, cache = GPT(50, 16, 2, 16, 2, rotary=rotary), torch.randint(50, (2, 12)), KeyValueCache()
    parts = [model(part, cache) for part in tokens.split([5, 1, 6], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(tokens))
