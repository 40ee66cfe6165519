"""task=seq2seq against plain transformers, and what data=pairs reports."""

import json

import pytest
import torch

from tasks.data.pairs import Pairs
from tasks.model_loss import ModelLoss
from tasks.models import huggingface
from tasks.seq2seq import Seq2Seq

transformers = pytest.importorskip("transformers", reason="needs the huggingface extra")

TOKENS = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
} | {"d_model": 16, "init_std": 0.5, "decoder_start_token_id": 3, "forced_eos_token_id": None}


def pairs(tmp_path, pretrained, rows, **options):
    lines = [json.dumps({"source": source, "target": target}) for source, target in rows]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    data = Pairs(tmp_path / "a.jsonl", pretrained["bert"], **{"val_fraction": 0, **options})
    data.setup("fit")
    return data


@pytest.mark.parametrize(("family", "sizes"), [("t5", T5), ("bart", BART), ("m2m_100", BART)])
def test_the_loss_and_the_greedy_text_are_those_of_transformers(tmp_path, pretrained, trainer, family, sizes):
    rows = [("the target " * number, "a name " * (5 - number)) for number in range(1, 5)]
    data = pairs(tmp_path, pretrained, rows, prefix="list: ", batch_size=3)
    config = transformers.AutoConfig.for_model(family, **TOKENS, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    task = Seq2Seq(model)
    [found] = trainer().validate(task, data.loader(data.parts["train"]), verbose=False)

    sources, targets = [f"list: {row[0].strip()}" for row in rows], [row[1].strip() for row in rows]
    batch = data.tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    labels = batch["labels"].masked_fill(batch["labels"] == 0, -100)
    expected = model(batch["input_ids"], batch["attention_mask"], labels=labels).loss
    assert found["val_loss"] == pytest.approx(expected.item(), rel=1e-5)

    tokens = data.encode_prompt("the target")
    assert tokens == data.tokenizer("list: the target")["input_ids"]
    plain = model.generate(torch.tensor([tokens]), max_new_tokens=6)[0, 1:].tolist()
    for each in (task, ModelLoss(model)):
        written = each.generate(tokens, 6, 0.0, 512, stop=data.stop_token_ids)
        assert written == [token for token in plain if token != 3]


def test_a_model_with_few_positions_names_both_lengths(tmp_path):
    transformers.BartConfig(**TOKENS, **BART, max_position_embeddings=64).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Set data\.context=64 data\.target_context=64"):
        huggingface.seq2seq(str(tmp_path), pretrained=False, context=128)


@pytest.mark.parametrize("target", ["the", "the<end>"])
def test_targets_without_an_end_token_are_reported(tmp_path, pretrained, caplog, target):
    (tmp_path / "a.jsonl").write_text(json.dumps({"source": "a", "target": target}))
    Pairs(tmp_path / "a.jsonl", pretrained["gpt2"], val_fraction=0).setup("fit")
    assert ("end each target with <end>" in caplog.text) == (target == "the")


def test_nothing_is_cut_or_lost_silently(tmp_path, pretrained, caplog):
    rows = [("a", "a"), ("a " * 9, "a"), ("the", "a " * 9), ("a", "\u2603")]
    limits = {"context": 6, "target_context": 7}
    with pytest.raises(ValueError, match=r"data\.context=6: .*line 2 \(11 tokens\)\. Raise it to 11"):
        pairs(tmp_path, pretrained, rows, **limits)
    cut = pairs(tmp_path, pretrained, rows, too_long="cut", **limits).parts["train"]
    assert (len(cut[1].source), len(cut[2].target), cut[2].target[-1]) == (6, 7, 3)
    assert all(words in caplog.text for words in ("line 2 (11", "line 3 (11", "[UNK]: ", "line 4"))
    assert len(pairs(tmp_path, pretrained, rows, too_long="skip", **limits).parts["train"]) == 2
    with pytest.raises(ValueError, match="line 2, has no target"):
        pairs(tmp_path, pretrained, [("a", "a"), ("a", "")])


def test_a_source_stays_in_one_split_and_the_fingerprint_follows_the_targets(tmp_path, pretrained):
    rows = [("a " * number, target) for number in range(1, 11) for target in ("the", "a")]
    data = pairs(tmp_path, pretrained, rows, val_fraction=0.2)
    train, val = ({len(pair.source) for pair in data.parts[part]} for part in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (8, 2, 10)
    changed = [(source, "name") for source, _ in rows]
    assert pairs(tmp_path, pretrained, changed, val_fraction=0.2).fingerprint() != data.fingerprint()


def test_a_translation_tokenizer_marks_each_side_with_its_language(tmp_path, pretrained):
    words = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a"]
    tokenizer = transformers.NllbTokenizer({word: number for number, word in enumerate(words)}, [])
    tokenizer.add_special_tokens({"extra_special_tokens": ["eng_Latn", "fra_Latn", "deu_Latn"]})
    tokenizer.save_pretrained(tmp_path / "nllb")
    folders, rows = {"bert": str(tmp_path / "nllb")}, [("a", "a")]
    with pytest.raises(ValueError, match=r"^data\.target_language: .* marks each text"):
        pairs(tmp_path, folders, rows)
    with pytest.raises(ValueError, match="has no language de"):
        pairs(tmp_path, folders, rows, target_language="de")
    with pytest.raises(ValueError, match="no tokens for languages"):
        pairs(tmp_path, pretrained, rows, target_language="de")
    data = pairs(tmp_path, folders, rows, source_language="fra_Latn", target_language="deu_Latn")
    [pair] = data.parts["train"]
    assert tokenizer.convert_ids_to_tokens([pair.source[0], pair.target[0]]) == ["fra_Latn", "deu_Latn"]
    data.tokenizer.save_pretrained(tmp_path / "export")
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")("a", text_target="a")
    assert (plain["input_ids"], plain["labels"]) == (pair.source.tolist(), pair.target.tolist())


@pytest.mark.parametrize("family", ["m2m_100", "mbart"])
def test_prediction_starts_the_decoder_with_the_target_language(tmp_path, family):
    words = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", "a"]
    vocabulary = {word: number for number, word in enumerate(words)}
    # mBART puts the language after the text, and NLLB before it.
    tokenizer = transformers.NllbTokenizer(vocabulary, [], legacy_behaviour=family == "mbart")
    tokenizer.add_special_tokens({"extra_special_tokens": ["eng_Latn", "deu_Latn"]})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    data = pairs(tmp_path, {"bert": str(tmp_path / "tokenizer")}, [("a", "a")], target_language="deu_Latn")
    ids = {"vocab_size": 200, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **ids, **BART | {"decoder_start_token_id": 2})
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    tokens, german = data.encode_prompt("a"), tokenizer.convert_tokens_to_ids("deu_Latn")
    option, skipped = ("decoder_start_token_id", 1) if family == "mbart" else ("forced_bos_token_id", 2)
    plain = model.generate(torch.tensor([tokens]), max_length=skipped + 6, **{option: german})
    arguments = (tokens, 6, 0.0, 512, data.stop_token_ids)
    written = Seq2Seq(model).generate(*arguments, empty_target=data.empty_target)
    assert written == plain[0, skipped:].tolist() != Seq2Seq(model).generate(*arguments)
