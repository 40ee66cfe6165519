import gzip
import json
import os
import pickle
import tracemalloc
from itertools import islice
from pathlib import Path

import pytest
import torch

from tasks.data import corpus, decoding
from tasks.data.splits import Shuffled
from tasks.data.text import Text

TEXT = "First line, café.\nSecond line – naïve.\n" * 5


def ready(path, **options):
    data = Text(path, **{"context": 8, "val_fraction": 0, **options})
    data.setup("fit")
    return data


def tokens_of(windows):
    return [
        int(windows[0][0][0]),
        *(token for _, targets in windows for token in targets.tolist() if token >= 0),
    ]


def trained_on(path, **options):
    return bytes(tokens_of(ready(path, **options).parts["train"])).decode()


def test_the_parts_are_the_text_once_each_in_order(tmp_path):
    (tmp_path / "a.txt").write_bytes(raw := bytes(range(32, 127)) + b"12345")
    data = ready(tmp_path / "a.txt", val_fraction=0.2, test_fraction=0.1)
    loaders = data.train_dataloader(), *data.val_dataloader(), *data.test_dataloader()
    assert [bytes(tokens_of(loader.dataset)) for loader in loaders] == [raw[:70], raw[70:90], raw[90:]]
    assert [bytes(part.tolist()) for part in data.parts["train"][1]] == [raw[8:16], raw[9:17]]


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r")),
        gzip.compress(TEXT.encode()),
    ],
    ids=range(8),
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, monkeypatch, raw):
    monkeypatch.setattr(decoding, "_CHUNK", 7)
    (tmp_path / "a.txt").write_bytes(raw)
    assert trained_on(tmp_path / "a.txt") == TEXT


def test_an_encoding_is_asked_for_and_applies_only_where_needed(tmp_path):
    (tmp_path / "1.txt").write_text(TEXT, "utf-8")
    (tmp_path / "2.txt").write_text("plain\n" + TEXT, "cp1252")
    with pytest.raises(
        ValueError, match=r"^data.path: .*2.txt, line 2, .*'First line, caf'.*data.encoding=cp1252"
    ):
        ready(tmp_path)
    assert trained_on(tmp_path, encoding="cp1252") == TEXT + "plain\n" + TEXT


def test_a_folder_is_read_in_order_and_says_what_it_skips(tmp_path, caplog):
    (tmp_path / "sub").mkdir()
    files = {
        "10.txt": b"ten",
        "9.TXT": b"nine\n",
        "sub/a.md": b"deep down",
        "empty.txt": b"",
        ".hidden": b"x",
    }
    for name, raw in {**files, "Thumbs.db": b"x", "9.TXT~": b"old", "logo.png": b"\x89PNG\r\n"}.items():
        (tmp_path / name).write_bytes(raw)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert trained_on(tmp_path) == "nine\nten\ndeep down"
    assert "not text: logo.png" in caplog.text
    assert trained_on(tmp_path, pattern="*.txt", context=2) == "nine\nten"


def test_a_held_out_file_inside_the_folder_is_not_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.txt").write_text("held out")
    assert trained_on(tmp_path, val_path=tmp_path / "b.txt") == TEXT
    with pytest.raises(ValueError, match="is held out"):
        ready(tmp_path / "b.txt", val_path=tmp_path / "b.txt")


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"", "is empty"),
        (b"short", "too few for a window of 9"),
        (b"%PDF-1.7 and so on", "a PDF document"),
        (b"\1\0\2\0\0\0\0\3" * 9, "zero bytes"),
        (b"line\n" * 2000 + b"\0", "line 2001, holds a zero byte"),
        (gzip.compress(TEXT.encode())[:-12], "damaged gzip"),
    ],
    ids=range(6),
)
def test_what_is_not_usable_text_is_refused(tmp_path, raw, message):
    (tmp_path / "a.txt").write_bytes(raw)
    with pytest.raises(ValueError, match=f"^data.path: .*a.txt.*{message}"):
        ready(tmp_path / "a.txt")


def test_a_mistyped_path_gets_a_suggestion(tmp_path):
    (tmp_path / "Corpus.txt").write_text(TEXT)
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*Corpus.txt"):
        ready(tmp_path / "corpus.text")


def test_the_cache_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text(TEXT)
    first, before = ready(path, cache_dir=cache), path.stat()
    with monkeypatch.context() as patch:
        patch.delattr(corpus, "read_text")
        assert ready(path, cache_dir=cache).fingerprint() == first.fingerprint()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text(TEXT.swapcase())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert trained_on(path, cache_dir=cache) == TEXT.swapcase()
    assert ready(path, cache_dir=cache).fingerprint() != first.fingerprint()
    assert bytes(tokens_of(first.parts["train"])).decode() == TEXT
    (entry,) = cache.glob("*.bin")
    entry.write_bytes(b"cut short")
    assert trained_on(path, cache_dir=cache) == TEXT.swapcase()


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"0123456789abcde\n" * (2 << 20))
    # The first read imports modules, which would count too.
    (tmp_path / "small.txt").write_bytes(b"0123456789abcde\n" * 64)
    next(iter(ready(tmp_path / "small.txt").train_dataloader()))
    tracemalloc.start()
    try:
        data = ready(tmp_path / "a.txt")
        batches = list(islice(data.train_dataloader(), 20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(batches) == 20 and peak < 12 << 20
    assert len(pickle.dumps(data.parts["train"])) < 2000
    if (maps := Path("/proc/self/maps")).exists():
        # Pages that are read through a map would stay resident.
        assert str(data.parts["train"].corpus.values.path) not in maps.read_text()


@pytest.mark.parametrize("size", [1, 2, 1000, 70001])
def test_the_shuffle_is_a_permutation_that_follows_the_seed(size):
    order, other = list(Shuffled(size)), list(Shuffled(size))
    torch.manual_seed(0)
    assert sorted(order) == list(range(size)) and list(Shuffled(size)) == order
    if size >= 1000:
        correlations = torch.corrcoef(
            torch.tensor([order[1:], order[:-1], other[1:], range(size - 1)]).float()
        )
        assert (correlations - torch.eye(4)).abs().max() < 4 / size**0.5


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_tokenizing_in_pieces_equals_tokenizing_at_once(tmp_path, monkeypatch, pretrained, prose, name):
    from transformers import AutoTokenizer

    monkeypatch.setattr(decoding, "_CHUNK", 301)
    (tmp_path / "a.txt").write_text(prose)
    expected = AutoTokenizer.from_pretrained(pretrained[name]).encode(prose, add_special_tokens=False)
    assert tokens_of(ready(tmp_path / "a.txt", tokenizer=pretrained[name]).parts["train"]) == expected


def test_files_are_divided_by_the_end_token(tmp_path, pretrained):
    (tmp_path / "a.txt").write_text("one café")
    (tmp_path / "b.txt").write_text("two")
    data = ready(tmp_path, tokenizer=pretrained["gpt2"], context=2)
    assert data.decode(tokens_of(data.parts["train"])) == "one café<end>two"


def test_the_state_refuses_another_tokenizer_and_needs_no_files(pretrained):
    state = json.loads(json.dumps(Text(Path("gone"), tokenizer=pretrained["gpt2"]).state_dict()))
    same = Text(Path("gone"), tokenizer=pretrained["gpt2"])
    same.load_state_dict(state)
    assert (same.vocab_size, same.decode(same.encode("naïve"))) == (400, "naïve")
    with pytest.raises(ValueError, match=r"^data.tokenizer: the run was trained with"):
        Text().load_state_dict(state)
