"""data=documents, against plain transformers and counts made by hand."""

import json
import pickle
import random
from collections import Counter

import pytest
import torch

from tasks.data import cache
from tasks.data.documents import Documents, parallel_tokenizer
from tasks.data.documents.mixture import Mixture
from tasks.data.documents.sources import Source, source_names
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.tasks.test_text import tokens_of


def write(path, texts, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return path


def texts_of(letters, count, seed=0):
    rng = random.Random(seed)
    return [f"{number}{''.join(rng.choices(letters, k=rng.randint(5, 40)))}" for number in range(count)]


def ready(*arguments, **options):
    data = Documents(*arguments, **{"val_fraction": 0, "context": 16, **options})
    data.setup("fit")
    return data


def documents_of(windows):
    return bytes(tokens_of(windows)).decode().split("\0")[:-1]


def test_the_tokens_are_the_tokenizers_with_an_end_token_after_each_document(
    tmp_path, pretrained, prose, monkeypatch
):
    from transformers import AutoTokenizer

    # Many chunks, and documents that are long enough to be tokenized in pieces.
    monkeypatch.setattr(parallel_tokenizer, "_CHUNK", 200)
    texts = [text for text in prose.split("\n\n") if text.strip()] + [prose, "The end."]
    for shard in range(0, len(texts), 5):
        write(tmp_path / f"part-{shard}.jsonl", texts[shard : shard + 5])
    tokenizer = AutoTokenizer.from_pretrained(pretrained["gpt2"])
    expected = [token for text in texts for token in [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]]
    assert tokens_of(ready(tmp_path, tokenizer=pretrained["gpt2"]).parts["train"][0]) == expected


def test_a_folder_of_several_formats(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write(tmp_path / "a.jsonl", ["one", "two"])
    (tmp_path / "b.csv").write_text('id,Text\n1,"three,\nfour"\n')
    parquet.write_table(pyarrow.table({"text": ["five", None]}), tmp_path / "c.parquet")
    (tmp_path / "d.txt").write_text("six\n\nseven " * 20_000)
    (tmp_path / "e.jsonl").touch()
    (tmp_path / "README.md").write_text("About this data.")
    expected = ["one", "two", "three,\nfour", "five", "six\n\nseven " * 20_000]
    assert documents_of(ready(tmp_path, context=4096).parts["train"][0]) == expected


def test_whole_documents_are_held_out_of_every_source(tmp_path):
    texts = {"web": texts_of("abc", 200), "code": texts_of("xyz", 12)}
    sources = [{"path": write(tmp_path / f"{name}.jsonl", own)} for name, own in texts.items()]
    data = ready(sources=sources, val_fraction=0.01, test_fraction=0.1)
    for number, (name, own) in enumerate(texts.items()):
        parts = [documents_of(data.parts[part][number]) for part in ("train", "val", "test")]
        assert all(parts) and [text for part in parts for text in part] == own
        assert data.parts["val"][number].source_name == name
    limited = ready(sources[0]["path"], val_fraction=0.5, max_held_out_tokens=100)
    assert 100 <= len(tokens_of(limited.parts["val"][0])) < 145


def test_held_out_files_inside_the_folder_are_not_trained_on(tmp_path, caplog):
    write(tmp_path / "train-0.jsonl", ["to learn"])
    write(tmp_path / "validation-0.jsonl", ["to check"])
    data = ready(tmp_path, val_path=tmp_path / "validation-*")
    assert [documents_of(data.parts[part][0]) for part in ("train", "val")] == [["to learn"], ["to check"]]
    assert "suggests held-out data" not in caplog.text
    ready(tmp_path)
    assert "validation-0.jsonl is trained on, although its name suggests held-out data" in caplog.text


def test_weights_are_shares_of_tokens_whatever_the_sizes(tmp_path):
    long = write(tmp_path / "long.jsonl", ["a" * 999] * 3, column="content")
    short = write(tmp_path / "short.jsonl", ["b" * 99] * 400)
    unused = write(tmp_path / "unused.jsonl", ["c" * 99] * 40)
    sources = [
        {"path": long, "weight": 3, "text_column": "content"},
        {"path": short, "weight": 1},
        {"path": unused, "weight": 0},
    ]
    data = ready(sources=sources, context=64, batch_size=20)
    batches = [targets.flatten().tolist() for _, targets in data.train_dataloader()]
    for seen in (Counter(batches[0] + batches[1]), Counter(token for batch in batches for token in batch)):
        assert seen[ord("a")] / (seen[ord("a")] + seen[ord("b")]) == pytest.approx(0.75, abs=0.03)
    assert (seen[ord("b")], seen[ord("c")]) == (99 * 400 - 1, 0)
    assert seen.total() - seen[-100] == pytest.approx(data.tokens_per_epoch(), abs=64)


@pytest.mark.parametrize("seed", range(5))
def test_a_mixture_keeps_its_shares_throughout_and_repeats_late(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 500) for _ in range(3)]
    counts = [size + rng.randint(0, 4000) for size in sizes]
    order = list(Mixture(sizes, counts))
    assert len(order) == sum(counts)
    for number, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        own = range(sum(sizes[:number]), sum(sizes[: number + 1]))
        positions = [position for position, index in enumerate(order) if index in own]
        assert len(positions) == count
        assert sorted(order[position] for position in positions[:size]) == list(own)
        assert all(abs(position * count / len(order) - k) < 4 for k, position in enumerate(positions))


def test_each_source_has_its_loss_and_gives_to_the_whole(tmp_path, trainer):
    sources = [
        {"path": write(tmp_path / "web" / "0.jsonl", texts_of("abc", 60)).parent},
        {"path": write(tmp_path / "code.jsonl", texts_of("{}[]", 30))},
    ]
    data = ready(sources=sources, val_fraction=0.2, batch_size=4)
    model = GPT(vocab_size=256, context=16, layers=1, width=16, heads=2)
    logged = {}
    for results in trainer().validate(LanguageModel(model), datamodule=data, verbose=False):
        logged |= results
    losses = {}
    for name, loader in zip(("web", "code"), data.val_dataloader(), strict=True):
        inputs, targets = (torch.cat(parts) for parts in zip(*loader, strict=True))
        each = torch.nn.functional.cross_entropy(model(inputs).transpose(1, 2), targets, reduction="none")
        losses[f"val_loss/{name}"] = each[targets != -100].detach()
    losses["val_loss"] = torch.cat(list(losses.values()))
    assert logged == pytest.approx({name: float(each.mean()) for name, each in losses.items()}, rel=1e-5)


def test_rows_that_are_left_out_are_reported_also_from_the_cache(tmp_path, caplog):
    path = tmp_path / "a.jsonl"
    path.write_text(
        '{"text": "one"}\n{"text": " "}\n{"text": "tw\n{"body": "x"}\n{"text": 4}\n{"text": "five"}\n'
    )
    with pytest.raises(ValueError, match=r"data\.path: .*a\.jsonl, line 3, is not valid JSON.*skip_broken"):
        ready(path)
    for _ in range(2):
        caplog.clear()
        assert documents_of(ready(path, skip_broken=True).parts["train"][0]) == ["one", "five"]
        assert f"skipped 1 document(s) with no text. The first is {path}, line 2" in caplog.text
        assert "skipped 3 broken row(s)" in caplog.text


def test_the_cache_is_used_until_a_shard_changes(tmp_path, monkeypatch):
    write(tmp_path / "0.jsonl", ["one", "two"])
    first = ready(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr("tasks.data.documents.reader.tokenize")
        assert ready(tmp_path).fingerprint() == first.fingerprint()
    write(tmp_path / "1.jsonl", ["three"])
    changed = ready(tmp_path)
    assert changed.fingerprint() != first.fingerprint()
    # A spawned loader worker gets the dataset this way, and a large file is read without a map.
    monkeypatch.setattr(cache, "_MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(cache, "_LONGEST_READ", 5)
    assert documents_of(pickle.loads(pickle.dumps(changed.parts["train"][0]))) == ["one", "two", "three"]


def test_names_of_sources():
    paths = ["web/", "data/code.jsonl.gz", "books/*.parquet", "en/wiki.csv", "de/wiki.csv", "me/set:10BT"]
    names = source_names([Source(path=path) for path in paths])
    assert names == ["web", "code", "books", "en_wiki", "de_wiki", "set_10BT"]
    assert len(set(source_names([Source(path="a.csv"), Source(path="a.jsonl")]))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"data\.path is missing"),
        ({"path": "a.jsonl", "sources": [{"path": "a.jsonl"}]}, "Keep one"),
        ({"sources": [{"path": "a.jsonl", "weight": 1}, {"path": "b"}]}, "b has no weight"),
        ({"sources": [{"path": "a.jsonl", "weight": 0}]}, "every weight is 0"),
        ({"sources": [{"path": "a.jsonl", "weight": -1}]}, "weight"),
        ({"sources": [{"path": "a.jsonl", "wieght": 1}]}, "wieght"),
        (
            {"sources": [{"path": "a.jsonl"}, {"path": "b.jsonl"}]},
            r"data\.sources\.1\.path: b\.jsonl does not",
        ),
        ({"path": "a.jsonl", "text_column": "body"}, "line 1, has no key body, only text"),
        ({"path": "chats.jsonl"}, "data=chat"),
        ({"path": "a.jsonl", "val_path": "a.jsonl"}, "is held out"),
        ({"path": "a.jsonl", "val_fraction": 0.1}, "too few"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", ["a"])
    write(tmp_path / "chats.jsonl", [[]], column="messages")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ready(**options)
