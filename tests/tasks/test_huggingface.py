import shutil

import pytest
import torch

from tasks.classification import Classification
from tasks.data.labelled_text import LabelledText
from tasks.data.text import Text
from tasks.language_model import LanguageModel
from tasks.models.huggingface import causal_lm, classifier
from trainer import ChainStrategy
from trainer.blocks import Recompute
from trainer.blocks._common.repeated_layers import repeated_layers

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")


def test_loss_and_generation_equal_plain_transformers(pretrained, trainer):
    task = LanguageModel(causal_lm(pretrained["gpt2"]))
    assert all(module.training for module in task.modules())
    assert {param.dtype for param in task.parameters()} == {torch.float32}
    plain = transformers.AutoModelForCausalLM.from_pretrained(pretrained["gpt2"], dtype=torch.float32)
    tokens, mask = torch.randint(1, 400, (2, 9)), (torch.arange(9) < torch.tensor([[9], [4]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    expected = plain(tokens, attention_mask=mask, labels=labels).loss.item()
    for batch in ((tokens[:, :-1], labels[:, 1:]), {"input_ids": tokens, "attention_mask": mask}):
        loader = torch.utils.data.DataLoader([batch], batch_size=None)
        assert trainer().validate(task, loader, verbose=False) == [{"val_loss": pytest.approx(expected)}]
    continued = plain.generate(tokens[:1], attention_mask=mask[:1], max_new_tokens=5, do_sample=False)
    assert task.generate(tokens[0].tolist(), 5, 0.0, 32) == continued[0, 9:].tolist()


def test_recompute_finds_the_layers_and_changes_no_bit(pretrained, prose, tmp_path, trainer):
    (tmp_path / "a.txt").write_text(prose)

    def trained(*blocks):
        torch.manual_seed(0)
        task = LanguageModel(causal_lm(pretrained["gpt2"]))
        task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0.1)
        data = Text(tmp_path / "a.txt", 16, 2, 0, tokenizer=pretrained["gpt2"])
        trainer(strategy=ChainStrategy(list(blocks)), max_steps=2).fit(task, datamodule=data)
        return task.model

    model = trained(Recompute())
    assert list(repeated_layers(model)) == ["transformer.h.0", "transformer.h.1"]
    torch.testing.assert_close(model.state_dict(), trained().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_padded_batches_classify_as_the_saved_model_does_one_by_one(pretrained, tmp_path, name):
    (tmp_path / "new.txt").write_text("a name\nthe target is a list of names\nx\n")
    data = LabelledText(tmp_path / "gone", tokenizer=pretrained[name], context=32)
    labels = ["no", "maybe", "yes"]
    model = classifier(
        pretrained[name], labels, config={"initializer_range": 1.0}, pad_token_id=data.pad_token_id
    )
    texts, loader = data.predict_files(tmp_path / "new.txt")
    results = Classification(model, labels).eval().predict_step(next(iter(loader)))
    model.save_pretrained(tmp_path / "out")
    data.tokenizer.save_pretrained(tmp_path / "out")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for text, result in zip(texts, results, strict=True):
        chance, index = plain(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0).max(0)
        assert result == {
            "label": plain.config.id2label[int(index)],
            "probability": pytest.approx(chance.item(), 1e-5),
        }
    assert len(repeated_layers(model)) == 2
    assert classifier(str(tmp_path / "out"), ["a", "b"])(torch.tensor([[5]])).logits.shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {}, "see the later ones"),
        ("gpt2", {"context": 33}, "data.context=32"),
        ("gpt2", {"vocab_size": 401}, "data.tokenizer"),
        ("gpt2", {"config": {"n_layers": 1}}, "Did you mean n_layer"),
        ("gpt2", {"config": {"n_layer": 3}}, "no weights that fit 12"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(pretrained, name, options, message):
    with pytest.raises(ValueError, match=f"^model\\..*{message}"):
        causal_lm(pretrained[name], **options)


def test_incomplete_folders_are_refused(pretrained, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        causal_lm(str(tmp_path / "gone"))
    shutil.copy(f"{pretrained['gpt2']}/config.json", tmp_path)
    with pytest.raises(ValueError, match=r"^data.tokenizer: "):
        Text(tokenizer=str(tmp_path))
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(ValueError, match=r"^model.name_or_path: .* could not be loaded"):
        causal_lm(str(tmp_path))
    assert causal_lm(str(tmp_path), pretrained=False, config={"n_layer": 1}).config.n_layer == 1


def test_a_head_with_the_labels_in_another_order_is_reported(pretrained, tmp_path, caplog):
    auto = transformers.AutoModelForSequenceClassification
    auto.from_pretrained(pretrained["bert"], id2label={0: "POS", 1: "NEG"}).save_pretrained(tmp_path)
    for labels in (["pos", "neg"], ["a", "b"]):
        classifier(str(tmp_path), labels)
    assert "another order" not in caplog.text
    classifier(str(tmp_path), ["neg", "pos"])
    assert """add 'data.labels=["pos", "neg"]'""" in caplog.text
