"""data=chat: row formats, reports of bad rows, splits and batches."""

import csv
import gzip
import json
import logging
import random

import pytest
import torch

pytest.importorskip("transformers", reason="needs the huggingface extra")

from tasks.data.chat import Chat
from tasks.data.text import Text


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def write(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def loaded(path, **options):
    data = Chat(path, **{"val_fraction": 0, **options})
    data.setup("fit")
    return data


def texts(data, part="train"):
    """Each example's text, and its counted text."""
    found = []
    for batch in data.loader(data.parts[part]):
        for tokens, mask, labels in zip(
            batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True
        ):
            assert torch.equal(labels[labels != -100], tokens[labels != -100])
            assert mask.tolist() == sorted(mask.tolist(), reverse=True) and (labels[mask == 0] == -100).all()
            found.append(
                (data.decode(tokens[mask == 1].tolist()), data.decode(labels[labels != -100].tolist()))
            )
    return found


def numbered(count, seed=0):
    lengths = random.Random(seed)
    return [{"prompt": f"q{n}", "completion": "a" * lengths.randint(1, 80)} for n in range(count)]


ASKED = "Café?\n\nNow"
EXPECTED = (f"<|im_start|>user\n{ASKED}<|im_end|>\n<|im_start|>assistant\n42<|im_end|>\n", "42<|im_end|>")


def test_every_row_format_gives_the_same_example(tmp_path):
    rows = [
        {"messages": turns(ASKED, "42"), "prompt": "ignored beside messages"},
        {"conversations": [{"from": "Human", "value": ASKED}, {"from": "gpt", "value": "42"}]},
        {"messages": turns([{"type": "text", "text": ASKED}], 42)},
        {"messages": json.dumps(turns(ASKED, "42"))},
        {"messages": repr(turns(ASKED, "42"))},
        {"prompt": ASKED, "completion": "42"},
        {"prompt": turns(ASKED), "completion": turns("", "42")[1:]},
        {"instruction": "Café?", "input": "Now", "output": 42},
        {"Instruction": ASKED, "input": "", "output": "42", "system": None},
    ]
    assert texts(loaded(write(tmp_path / "a.jsonl", rows))) == [EXPECTED] * len(rows)


def test_every_file_format_gives_the_same_example(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    row = {"messages": turns(ASKED, "42")}
    (tmp_path / "a.json").write_text(json.dumps([row], indent=2))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    with (tmp_path / "c.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["prompt", "completion"], [ASKED, "42"]])
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "d.parquet")
    assert texts(loaded(tmp_path)) == [EXPECTED] * 4
    assert texts(loaded(tmp_path / "*.json*")) == [EXPECTED] * 2


def test_which_turns_count(tmp_path):
    muted = turns("q", "one", "q", "two")
    muted[1]["weight"] = 0
    rows = [
        {"messages": turns("q", "one", "q", "two", "unanswered")},
        {"messages": muted},
        {"prompt": turns("q", "one", "q"), "completion": "two"},
        {"system": "s", "history": [["q", "one"]], "instruction": "q", "output": '[{"a": 1}]'},
    ]
    path = write(tmp_path / "a.jsonl", rows)
    counted = [counted.split("<|im_end|>")[:-1] for _, counted in texts(loaded(path))]
    assert counted == [["one", "two"], ["two"], ["two"], ["one", '[{"a": 1}]']]
    assert all(text == counted for text, counted in texts(loaded(path, train_on="all")))


def test_one_error_lists_every_bad_row_and_skipping_warns_in_every_run(tmp_path, caplog):
    bad = {
        "not valid JSON": '{"messages": [',
        "unknown role 'narrator' in message 1": {"messages": [{"role": "narrator", "content": "x"}]},
        "empty answer in message 2": {"messages": turns("q", " ")},
        "completion is missing": {"prompt": "q"},
        "nothing in prompt": {"Prompt": None, "completion": "a"},
        "no assistant message": {"messages": turns("q")},
        "use data=documents": {"text": "x"},
        "no list of messages": {"messages": "hello"},
        "other than text": {"messages": turns([{"type": "image"}], "a")},
        "broken tool call": {"messages": [*turns("q"), {"role": "assistant", "tool_calls": [{"x": 1}]}]},
    }
    path = write(tmp_path / "a.jsonl", [*numbered(1), *bad.values()])
    with pytest.raises(ValueError, match=r"10 row.*data\.skip_broken") as raised:
        loaded(path)
    for line, (cause, reported) in enumerate(zip(bad, str(raised.value).splitlines()[1:], strict=True), 2):
        assert f"a.jsonl, line {line}," in reported and cause in reported
    for _ in ("written", "cached"):
        caplog.clear()
        assert len(texts(loaded(path, skip_broken=True))) == 1
        assert "skipped 10 broken" in caplog.text and "line 10," in caplog.text


def test_examples_that_are_too_long(tmp_path, caplog):
    rows = [{"messages": turns(*pair)} for pair in [("q", "a"), ("q", "a" * 50), ("q" * 50, "a")]]
    path = write(tmp_path / "a.jsonl", rows)
    with pytest.raises(ValueError, match=r"(?s)data\.context=30\. Raise it to 72.*line 2, has 72.*line 3"):
        loaded(path, context=30)
    with pytest.raises(ValueError, match=r"data\.batch_tokens=30"):
        loaded(path, batch_tokens=30)
    assert len(texts(loaded(path, context=30, too_long="skip"))) == 1
    assert "skipped 2 example(s)" in caplog.text
    caplog.clear()
    assert [counted for _, counted in texts(loaded(path, context=30, too_long="cut"))] == [
        "a<|im_end|>",
        "a" * 10,
    ]
    cut, skipped = caplog.messages
    assert "cut 1" in cut and "line 2" in cut and "no answer" in skipped and "line 3" in skipped


def test_the_first_example_is_printed_with_its_counted_tokens_marked(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    loaded(write(tmp_path / "a.jsonl", [{"messages": turns("Hi\x1b[2J", "Yes")}]))
    assert "Hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n[[Yes<|im_end|>]]" in caplog.text


def test_splits_keep_copies_together_and_do_not_depend_on_the_order(tmp_path, caplog):
    rows = numbered(100) * 2
    splits = []
    for name, order in [("a.jsonl", rows), ("b.jsonl", rows[::-1])]:
        data = loaded(write(tmp_path / name, order), val_fraction=0.1, test_fraction=0.2)
        splits.append([sorted(texts(data, part)) for part in ("train", "val", "test")])
    assert splits[0] == splits[1] and [len(part) for part in splits[0]] == [140, 20, 40]
    assert sum(len(set(part)) for part in splits[0]) == 100
    assert sorted(texts(loaded(tmp_path / "a.jsonl", val_fraction=0.1, split_seed=1), "val")) != splits[0][1]
    assert len(loaded(tmp_path, val_path=tmp_path / "b.jsonl").parts["train"]) == 200
    assert "200 of the 200 val examples are in the training data" in caplog.text
    with pytest.raises(ValueError, match=r"data\.val_fraction.*none to train on"):
        loaded(write(tmp_path / "one.jsonl", rows[:1]), val_fraction=0.1)


@pytest.mark.parametrize("budget", [128, 500])
def test_batch_tokens_uses_each_example_once_and_fills_the_batches(tmp_path, budget):
    path = write(tmp_path / "a.jsonl", numbered(300, seed=budget))
    state = torch.get_rng_state()
    data = loaded(path, batch_tokens=budget)
    assert torch.equal(state, torch.get_rng_state())
    sizes = [int(batch["attention_mask"].sum()) for batch in data.train_dataloader()]
    assert max(sizes) <= budget and data.tokens_per_batch() == sum(sizes) / len(sizes) > 0.88 * budget
    assert sorted(texts(data)) == sorted(texts(loaded(path)))


def test_the_fingerprint_follows_what_is_trained_on(tmp_path):
    path = write(tmp_path / "a.jsonl", numbered(20))
    first = loaded(path).fingerprint()
    assert loaded(path, packing=False, batch_size=2, cache_dir=tmp_path / "cache").fingerprint() == first
    others = [
        loaded(path, **change)
        for change in ({"train_on": "all"}, {"val_fraction": 0.2}, {"batch_tokens": 200})
    ]
    others.append(loaded(write(path, numbered(20, seed=1))))
    assert len({first, *(data.fingerprint() for data in others)}) == 5


@pytest.mark.parametrize(
    ("row", "reader"),
    [
        ({"messages": turns("q", "a")}, "set data=chat"),
        ({"text": "words"}, "set data=documents"),
        ({"text": "words", "label": 1}, "set data=labelled_text"),
        ({"body": "words"}, "data.text_column"),
    ],
)
def test_text_names_the_reader_for_a_file_of_records(tmp_path, caplog, row, reader):
    Text(write(tmp_path / "a.txt", [row] * 50), context=8).setup("fit")
    assert reader in caplog.text and "raw text" in caplog.text
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    (folder := tmp_path / "shards").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "a.parquet")
    with pytest.raises(ValueError, match=f"Parquet.*{reader}"):
        Text(folder).setup("fit")


def test_text_does_not_warn_of_prose(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("{braces}, and commas, in prose\n" * 50)
    Text(tmp_path / "a.txt", context=8).setup("fit")
    assert not caplog.messages
