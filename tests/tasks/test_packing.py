"""Packed examples give plain transformers' loss and gradients, or the model is not packed."""

import random
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.nn import functional

from tasks.language import kernel_check, packer
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.tasks.language_models import (
    LENGTHS,
    PACKABLE,
    UNPACKABLE,
    assert_same,
    build,
    gradients,
    padded_batch,
)

pytest.importorskip("transformers", reason="needs the huggingface extra")
pytestmark = pytest.mark.filterwarnings("ignore:.*self.log")


def step(model, batch, data=None, **options):
    """Returns the task's loss and gradients, and the shape of the tokens that the model was given."""
    task, shapes = LanguageModel(model, **options), []
    task.log = lambda *args, **kwargs: None
    task.trainer = SimpleNamespace(datamodule=data)
    task.setup("fit")
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(tuple(args[0].shape))
    )
    result = gradients(model, task.training_step(batch, 0)["loss"])
    hook.remove()
    task.teardown("fit")
    (shape,) = shapes
    return result, shape


def plain(model, batch, **options):
    return gradients(model, model(**batch, **options).loss)


@pytest.mark.parametrize("family", PACKABLE)
def test_loss_and_gradients_are_those_of_transformers(family):
    model, batch = build(family), padded_batch()
    expected, attention = plain(model, batch), model.config._attn_implementation
    for packing, shape in ((True, (1, sum(LENGTHS))), (False, (len(LENGTHS), max(LENGTHS)))):
        actual, seen = step(model, batch, SimpleNamespace(packing=packing), chunked_head=True)
        assert_same(actual, expected)
        assert seen == shape
        assert model.config._attn_implementation == attention


def test_the_built_in_gpt_takes_chat_batches_packed_or_not():
    model, batch = GPT(97, max(LENGTHS), 2, 16, 2), padded_batch()
    logits = model(batch["input_ids"])[:, :-1]
    expected = gradients(model, functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:]))
    for packing, rows in ((True, 1), (False, len(LENGTHS))):
        actual, shape = step(model, batch, packing=packing)
        assert_same(actual, expected)
        assert shape[0] == rows


@pytest.mark.parametrize("family", UNPACKABLE)
def test_a_model_that_would_mix_examples_stays_padded_or_is_refused(family, caplog):
    model, batch = build(family), padded_batch()
    with caplog.at_level("INFO"):
        actual, shape = step(model, batch, SimpleNamespace(packing="auto"))
    assert_same(actual, plain(model, batch))
    assert shape == batch["input_ids"].shape
    assert "data.packing: batches stay padded" in caplog.text
    with pytest.raises(MisconfigurationException, match=r"data\.packing=true cannot be used with .*, as "):
        step(model, batch, SimpleNamespace(packing=True))


def test_a_layer_that_the_user_added_is_checked_too():
    model = build("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-7 * output.roll(1, 1))
    with pytest.raises(MisconfigurationException, match="would influence the next"):
        step(model, padded_batch(), packing=True)


@pytest.mark.parametrize(("family", "packs"), [("gemma2", True), ("gpt2", True), ("lfm2", False)])
def test_a_model_without_weights_is_checked_as_a_small_one(family, packs):
    with torch.device("meta"):
        model = build(family, vocab_size=200_000, intermediate_size=1 << 20)
    task = LanguageModel(model, packing="auto")
    task.setup("fit")
    assert (task._shortcuts.packer is not None) == packs
    assert task._shortcuts.head.transform.cap == (2.0 if family == "gemma2" else None)


def test_the_check_draws_no_random_numbers(monkeypatch):
    model = build("llama")
    monkeypatch.setattr(packer, "_MOST_PARAMETERS", 0)
    before = torch.get_rng_state()
    LanguageModel(model, packing=True, chunked_head=True).setup("fit")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("batch_tokens", [None, 120])
def test_the_router_loss_is_that_of_transformers(batch_tokens):
    model, batch = build("mixtral"), padded_batch()
    expected = plain(model, batch, output_router_logits=True)
    assert expected["loss"] > plain(model, batch)["loss"] + 0.5
    for packing in (True, False):
        data = SimpleNamespace(packing=packing, batch_tokens=batch_tokens)
        assert_same(step(model, batch, data, aux_loss=True)[0], expected)


def test_a_router_loss_that_would_add_nothing_is_refused():
    with pytest.raises(ValueError, match="LlamaForCausalLM has no router loss"):
        LanguageModel(build("llama"), aux_loss=True)
    with pytest.raises(ValueError, match="coefficient for its router loss is 0"):
        LanguageModel(build("mixtral", router_aux_loss_coef=0.0), aux_loss=True)


def test_random_batches_fill_batch_tokens_and_keep_their_loss():
    model, rng = build("mistral"), random.Random(0)
    for seed in range(6):
        lengths = [rng.randint(1, 30) for _ in range(rng.randint(0, 4))] + [rng.randint(2, 30)]
        batch, size = padded_batch(lengths, seed), sum(lengths) + rng.randrange(sum(lengths))
        actual, shape = step(model, batch, SimpleNamespace(packing=True, batch_tokens=size))
        assert_same(actual, plain(model, batch))
        assert shape == (1, size)


def test_attention_dropout_still_acts():
    model, batch = build("llama", attention_dropout=0.5), padded_batch()
    assert len({float(step(model, batch, packing=True)[0]["loss"]) for _ in range(2)}) == 2


@pytest.mark.parametrize("lengths", [LENGTHS, (20,)])
@pytest.mark.parametrize("change", ["gap", "label on padding", "positions"])
def test_a_batch_that_packing_would_change_stays_padded(change, lengths):
    model, batch = build("gemma2"), padded_batch(lengths)
    if change == "gap":
        batch["attention_mask"][0, 2] = 0
    elif change == "label on padding":
        batch["attention_mask"][0, -2:], batch["labels"][0, -1] = 0, 5
    else:
        batch["position_ids"] = 2 * torch.arange(max(lengths)).expand(len(lengths), -1)
    actual, shape = step(model, batch, packing=True)
    assert_same(actual, plain(model, batch))
    assert shape == batch["input_ids"].shape


def test_a_packed_step_reads_nothing_from_the_device():
    model, batch, meta = build("llama"), padded_batch(), torch.device("meta")
    task = LanguageModel(model, packing=True)
    task.setup("fit")
    result = task.to(meta).training_step(task.transfer_batch_to_device(batch, meta, 0), 0)
    result["loss"].backward()
    assert result["weight"] == int((batch["labels"][:, 1:] != -100).sum())


@pytest.mark.parametrize("flaw", [None, "joins examples", "wider window", "no scale"])
def test_the_check_of_cudas_kernel_finds_a_wrong_one(monkeypatch, flaw):
    def kernel(query, key, value, packing, scale, window):
        lengths = [sum(packing.lengths)] if flaw == "joins examples" else packing.lengths
        mask = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril()
        if window:
            mask = mask.triu(1 - window - (flaw == "wider window"))
        options = {"scale": None if flaw == "no scale" else scale, "enable_gqa": True}
        return functional.scaled_dot_product_attention(query, key, value, mask > 0, **options).transpose(1, 2)

    monkeypatch.setattr(kernel_check, "flash_attention", kernel)
    assert (kernel_check.kernel_fault(torch.device("cpu")) is None) == (flaw is None)
