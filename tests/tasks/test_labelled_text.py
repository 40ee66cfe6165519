import csv
import io
import json
from collections import Counter
from pathlib import Path

import pytest

from tasks.data.labelled_text import LabelledText

ROWS = [("good, very", "pos"), ('a "so-so" café; meh', "neg"), ("two\nlines", "pos"), ("NA", "neg")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return buffer.getvalue()


def ready(folder, content, name="data.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = LabelledText(folder / name, **{"val_fraction": 0, **options})
    data.setup("fit")
    return data


def rows_of(data, part="train"):
    return [(data.decode(tokens.tolist()), data.labels[target]) for tokens, target in data.parts[part]]


JSON_LINES = "".join(json.dumps({"id": 1, "Text": text, "label": label}) + "\n" for text, label in ROWS)
SAME = {
    "plain.csv": table(),
    "excel.CSV": table(delimiter=";", lineterminator="\r\n").encode("utf-8-sig"),
    "unicode.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "mac.csv": table().replace("\n", "\r"),
    "hint.csv": "sep=|\n" + table(delimiter="|", quoting=csv.QUOTE_ALL),
    "title.csv": 'Reviews, "2024\n\n,,\n' + table() + ",\n\n \n\x1a",
    "names.csv": table(header=(" TEXT ", "Label\u00a0")),
    "columns.csv": table(
        [(n, label, text, "") for n, (text, label) in enumerate(ROWS)], ("", "label", "text", "")
    ),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "spaces.csv": table([(text, f" {label} ") for text, label in ROWS]),
    "lines.jsonl": JSON_LINES.replace("}\n", "}\r\n\n"),
    "lines.txt": JSON_LINES,
    "array.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2),
}


@pytest.mark.parametrize("name", SAME)
def test_how_a_table_was_saved_makes_no_difference(tmp_path, name):
    assert rows_of(ready(tmp_path, SAME[name], name)) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,x\nb, c,y\n", "line 3, has 3 fields, not 2"),
        ("text,label,\na,x,\nb, c,y\n", "line 3, has 3 fields, not 2"),
        ("text,label\na,x\nb\n", "line 3, has no label"),
        ("text,label\na,x\n,y\n", "line 3, has no text"),
        ('text,label\na,x\n"b,y\nc,x\n', "line 3, has a quote that is not closed"),
        ('text,label\na,x\nz,y\n"b,y\nc 5",x\n', "line 4, opens a quote that takes in 2 lines"),
        ("Title\nreview,label\na,x\n", "data.text_column: .* Line 2 has 'review', 'label'"),
        ("text,label,LABEL,label\na,x,y,z\n", "line 1, has 2 columns named label"),
        ("text,label\na,x\nb,x\n", "two labels or more"),
        ("text,label\na,A\nb,a\nc,A\n", "line 3 has the label 'a'.*case_sensitive"),
        ("text,label\n", "no rows"),
        ("text,label\na,x\ncafé,y\n".encode("cp1252"), "line 3, is not valid utf-8"),
        (b"PK\x03\x04rest", "a spreadsheet"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": 0\n', "line 2, is not valid JSON"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": NaN}\n', "line 2, has no label"),
        ('{"text": "a", "label": [1, 2]}\n', "line 1, has several values for label"),
        ('{"text": "a", "label": 1, "label": 2}\n', "line 1, has the key label twice"),
        ('{"text": "\\ud83d", "label": 1}\n', "line 1, has half"),
        ('{"text": "a", "class": 1}\n', "data.label_column: .* It has text, class"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=message) as refusal:
        ready(tmp_path, content)
    assert str(refusal.value).startswith("data.") and "data.csv" in str(refusal.value)


def test_the_fixes_that_refusals_name_work(tmp_path, caplog):
    stray = 'text,label\na,x\nz,y\n"b,y\nc 5",x\n'
    assert rows_of(ready(tmp_path, stray, quoted=False))[2:] == [('"b', "y"), ('c 5"', "x")]
    assert rows_of(ready(tmp_path, stray, quoted=True))[2:] == [("b,y\nc 5", "x")]
    assert rows_of(ready(tmp_path, table().encode("cp1252"), encoding="cp1252")) == ROWS
    assert rows_of(ready(tmp_path, table(header=None), text_column=1, label_column=2)) == ROWS
    assert ready(tmp_path, "text,label\na,A\nb,a\n", case_sensitive=True).labels == ["A", "a"]
    assert rows_of(ready(tmp_path, table() + "no label\n", skip_broken=True)) == ROWS
    assert "without a text or a label: line 7" in caplog.text


def test_a_header_is_not_taken_for_a_row(tmp_path):
    with pytest.raises(ValueError, match="line 1, looks like a header"):
        ready(tmp_path, table(), text_column=1, label_column=2)


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    data = ready(tmp_path, 'text\tlabel\n"Hi" he said\tx\n"open\ty\n', "data.tsv")
    assert rows_of(data) == [('"Hi" he said', "x"), ('"open', "y")]


def test_spellings_of_a_label_are_one_label(tmp_path, caplog):
    labels = ["10", "9.0", "9.0E+00", "Café", "Cafe\u0301", "CAFÉ.", "None"]
    data = ready(tmp_path, table(enumerate(labels)))
    assert data.labels == ["9", "10", "Café", "None"]
    assert [label for _, label in rows_of(data)] == ["10", "9", "9", "Café", "Café", "Café", "None"]
    assert "'CAFÉ.'" in caplog.text and "only one sample: '10' (" in caplog.text


def test_splits_are_seeded_disjoint_and_stratified(tmp_path):
    rows = [(f"text {n}", "rare" if n < 20 else "common") for n in range(100)] * 2

    def parts(rows, **options):
        data = ready(tmp_path, table(rows), val_fraction=0.2, test_fraction=0.1, **options)
        return [sorted(rows_of(data, part)) for part in ("train", "val", "test")]

    train, val, test = parts(rows)
    assert sorted(train + val + test) == sorted(rows)
    assert len(set(train)) + len(set(val)) + len(set(test)) == 100
    assert Counter(label for _, label in val) == {"common": 32, "rare": 8}
    assert Counter(label for _, label in test) == {"common": 16, "rare": 4}
    assert parts(rows[::-1])[1] == val != parts(rows, split_seed=1)[1]


def test_held_out_files_use_the_training_labels(tmp_path, caplog):
    (tmp_path / "val.csv").write_text("text,label\nnew,POS\nNA,neg\n")
    data = ready(tmp_path, table(), val_path=tmp_path / "val.csv")
    assert rows_of(data, "val") == [("new", "pos"), ("NA", "neg")] and data.test_dataloader() == []
    assert "1 of the 2 val samples are in the training data" in caplog.text
    (tmp_path / "val.csv").write_text("text,label\nnew,other\n")
    with pytest.raises(ValueError, match=r"^data.val_path: .*line 2 has the label 'other'"):
        ready(tmp_path, table(), val_path=tmp_path / "val.csv")


def test_changed_data_is_noticed(tmp_path):
    first = ready(tmp_path, table())
    assert ready(tmp_path, table(delimiter=";")).fingerprint() == first.fingerprint()
    for last in (("NB", "neg"), ("NA", "pos")):
        assert ready(tmp_path, table([*ROWS[:3], last])).fingerprint() != first.fingerprint()
    with pytest.raises(ValueError, match="bad is new, neg is gone"):
        ready(tmp_path, table().replace("neg", "bad")).load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", "one, two\n\nthree\n"),
        ("new.csv", "Text\none, two\nthree\n"),
        ("new.csv", 'id,text\n1,"one, two"\n2,three\n'),
        ("new.jsonl", '{"text": "one, two"}\n{"text": "three"}'),
    ],
)
def test_prediction_and_testing_need_no_training_file(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    (tmp_path / "test.csv").write_text("text,label\nonly,pos\n")
    data = LabelledText(Path("gone"), test_path=tmp_path / "test.csv")
    data.load_state_dict(json.loads(json.dumps(ready(tmp_path, table()).state_dict())))
    names, loader = data.predict_files(tmp_path / name)
    ((inputs, _),) = loader
    assert names == ["one, two", "three"]
    assert inputs["input_ids"].tolist() == [list(b"one, two"), list(b"three\0\0\0")]
    assert inputs["attention_mask"].sum(1).tolist() == [8, 5]
    data.setup("test")
    assert (data.num_classes, data.parts["test"][0][1]) == (2, 1)


def test_long_texts_are_cut_with_a_warning_and_keep_their_end_token(tmp_path, caplog, pretrained):
    data = ready(
        tmp_path, table([("the name " * 30, "x"), ("a", "y")]), tokenizer=pretrained["bert"], context=8
    )
    expected = data.tokenizer(("the name " * 30).strip(), truncation=True, max_length=8)["input_ids"]
    assert data.parts["train"][0][0].tolist() == expected and expected[-1] == 3
    assert "1 of the 2 texts" in caplog.text


def test_parquet_and_shards_give_the_rows_of_one_table(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [(text, int(label == "pos")) for text, label in ROWS]
    expected = rows_of(ready(tmp_path, table(rows)))
    shards = tmp_path / "shards"
    shards.mkdir()
    (shards / "part-0.csv").write_text(table(rows[:2]))
    texts, labels = zip(*rows[2:], strict=True)
    parquet.write_table(pyarrow.table({"label": labels, "text": texts}), shards / "part-1.parquet")
    for path in (shards, shards / "part-*"):
        data = LabelledText(path, val_fraction=0)
        data.setup("fit")
        assert rows_of(data) == expected
    parquet.write_table(pyarrow.table({"label": [1, None], "text": texts}), shards / "part-1.parquet")
    with pytest.raises(ValueError, match=r"part-1\.parquet, row 2, has no label"):
        LabelledText(shards).setup("fit")
    with pytest.raises(ValueError, match=r"data\.label_column: .* has no column stars"):
        LabelledText(shards / "part-1.parquet", label_column="stars").setup("fit")
