"""A text's result in a padded batch equals what plain transformers gives the text alone."""

import pytest
import torch
from torch.nn import functional

from tasks.classification import Classification
from tasks.data.labelled_text import LabelledText
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPTClassifier
from tasks.models.huggingface import causal_lm, classifier
from tasks.padding import move_padding

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

WORDS = ["red", "green", "blue", "tall", "short", "warm", "cold", "dry"]
TEXTS = [" ".join(WORDS[start : start + count]) for start, count in ((0, 8), (3, 1), (1, 5), (5, 2))]
TARGETS = torch.tensor([0, 1, 1, 0])

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
XLM = {**SIZES, "init_std": 0.3, "embed_init_std": 0.3, "pad_index": 1}
BERT = {**SIZES, "intermediate_size": 16, "initializer_range": 0.3}
XLNET = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.3}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
# By what the model reads and how it counts positions: its type, its settings and the side that it needs.
FAMILIES = {
    "last, relative": ("xlnet", XLNET, "left"),
    "last, absolute": ("xlm", {**XLM, "summary_type": "last"}, "left"),
    "first, relative": ("xlnet", {**XLNET, "summary_type": "first"}, "right"),
    "first, absolute": ("bert", BERT, "right"),
    "first, counted from the mask": ("roberta", BERT, "right"),
    "last token, absolute": ("gpt2", {**SIZES, "initializer_range": 0.3}, "right"),
    "last token, rotary": ("llama", BERT, "right"),
    "end token, encoder-decoder": ("bart", {**BART, "init_std": 0.3}, "right"),
}


def save_model(folder, kind, settings, tokenizer_side="right"):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: index for index, word in enumerate(["<unk>", "<pad>", "</s>", "<s>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("</s>", 2), ("<s>", 3)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", padding_side=tokenizer_side
    )
    tokenizer.save_pretrained(folder / "tokenizer")
    tokens = {"vocab_size": 12, "pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 3}
    config = transformers.AutoConfig.for_model(kind, num_labels=2, **tokens, **settings)
    plain = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    plain.save_pretrained(folder / "model")
    return plain, tokenizer


def logits_alone(model, tokenizer):
    return torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in TEXTS])


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters() if param.grad is not None}


@pytest.mark.filterwarnings("ignore:.*self.log")
@pytest.mark.parametrize("tokenizer_side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_is_classified_as_its_texts_are_alone(tmp_path, trainer, family, tokenizer_side):
    kind, settings, side = FAMILIES[family]
    plain, tokenizer = save_model(tmp_path, kind, settings, tokenizer_side)
    expected = logits_alone(plain, tokenizer)
    loss = functional.cross_entropy(expected, TARGETS)
    loss.backward()

    rows = tmp_path / "rows.csv"
    rows.write_text("text,label\n" + "".join(map("{},{}\n".format, TEXTS, TARGETS.tolist())))
    data = LabelledText(rows, tokenizer=str(tmp_path / "tokenizer"), val_path=rows)
    data.setup("fit")
    model = classifier(str(tmp_path / "model"), data.labels, pad_token_id=data.pad_token_id)
    task = Classification(model, data.labels).eval()
    assert model.padding_side == side

    trained = task.training_step(next(iter(data.train_dataloader())), 0)["loss"]
    trained.backward()
    torch.testing.assert_close(trained, loss)
    torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-4)
    (metrics,) = trainer().validate(task, data.val_dataloader(), verbose=False)
    assert metrics["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    predictions = task.predict_step(next(iter(data.predict_files(rows)[1])))
    probabilities = expected.softmax(1).amax(1).tolist()
    assert [row["probability"] for row in predictions] == pytest.approx(probabilities, rel=1e-5)

    # A user's own data, padded by the tokenizer, and a model that the user loaded.
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    torch.testing.assert_close(Classification(plain)(batch), expected, atol=1e-4, rtol=1e-4)
    positional = plain(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    torch.testing.assert_close(positional, expected, atol=1e-4, rtol=1e-4)


def test_a_model_that_no_side_suits_gets_a_warning(tmp_path, caplog):
    save_model(tmp_path, "xlnet", {**XLNET, "summary_type": "mean"})
    assert classifier(str(tmp_path / "model"), ["a", "b"]).padding_side is None
    assert "does not ignore padding on either side" in caplog.text


def test_finding_the_side_changes_no_bit_of_a_right_padded_batch(tmp_path):
    plain, tokenizer = save_model(tmp_path, "bert", BERT)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    state = torch.get_rng_state()
    expected = plain.train()(**batch).logits
    torch.set_rng_state(state)
    assert torch.equal(Classification(plain)(batch), expected)


@pytest.mark.filterwarnings("ignore:.*self.log")
def test_a_language_model_gives_left_padded_texts_their_own_loss(pretrained):
    model = causal_lm(pretrained["gpt2"], pretrained=False, config={"initializer_range": 0.3}).eval()
    tokens = torch.randint(1, 400, (2, 9))
    mask = (torch.arange(9) >= torch.tensor([[0], [5]])).long()
    first, second = (model(row[None], labels=row[None]).loss for row in (tokens[0], tokens[1, 5:]))
    result = LanguageModel(model).training_step({"input_ids": tokens * mask, "attention_mask": mask}, 0)
    assert result["weight"] == 8 + 3
    torch.testing.assert_close(result["loss"], (8 * first + 3 * second) / 11)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_moves_from_any_place_and_the_built_in_classifier_ignores_it(side):
    model = GPTClassifier(50, 9, 3, layers=1, width=8, heads=2).eval()
    starts, lengths = torch.randint(0, 5, (20, 1)), torch.randint(1, 6, (20, 1))
    mask = (torch.arange(9) >= starts) & (torch.arange(9) < starts + lengths)
    tokens = torch.randint(1, 50, (20, 9)) * mask
    texts = [row[row > 0] for row in tokens]
    moved = move_padding({"input_ids": tokens, "attention_mask": mask, "labels": lengths[:, 0]}, side)
    for row, text in zip(moved["input_ids"], texts, strict=True):
        assert torch.equal(row[: len(text)] if side == "right" else row[-len(text) :], text)
    assert torch.equal(moved["attention_mask"], moved["input_ids"] > 0)
    assert torch.equal(moved["labels"], lengths[:, 0])
    alone = torch.cat([model(text[None]) for text in texts])
    torch.testing.assert_close(model(moved["input_ids"], moved["attention_mask"]), alone)
