"""The streaming reader of record files, against the libraries that write them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import pytest

from tasks.data import decoding
from tasks.data.records import BrokenRecord, TextOptions, file_format, read_records, record_files

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

ROWS = [
    {"id": "1", "text": 'He said "no", twice.'},
    {"id": "2", "text": "  indented\nand a second line"},
    {"id": "3", "text": "naïve café; 東京 😀 \\ [1] {x}"},
]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet_bytes(rows):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file, row_group_size=2)
    return file.getvalue()


def read(path, content, columns=("id", "text"), **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records("data.path", path, columns, **options))


SAVED = {
    "rows.jsonl": jsonl(ROWS),
    "windows.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n") + "\r\n\x1a",
    "powershell.jsonl": jsonl(ROWS).encode("utf-16"),
    "joined.jsonl": jsonl(ROWS[:1]) + "\n\ufeff" + jsonl(ROWS[1:]).rstrip(),
    "no-suffix": jsonl(ROWS),
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "INDENTED.JSON": json.dumps(ROWS, indent=2),
    "rows.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "rows.json.bz2": bz2.compress(jsonl(ROWS).encode()),
    "rows.csv.xz": lzma.compress(table(ROWS).encode()),
    "rows.jsonl.zst": pyarrow.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "rows.tsv": table(ROWS, delimiter="\t"),
    "excel.csv": "\ufeffsep=;\r\n" + table(ROWS, delimiter=";").replace("id;text", "ID;Text ") + ";\r\n",
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "rows.parquet": parquet_bytes(ROWS),
    "pandas.parquet.gzip": parquet_bytes(ROWS),
    "rows.parquet.gz": gzip.compress(parquet_bytes(ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    assert [record.values for record in read(tmp_path / name, SAVED[name])] == ROWS


def test_rows_know_their_place(tmp_path):
    lines = {"rows.jsonl": [1, 2, 3], "INDENTED.JSON": [2, 6, 10], "excel.csv": [3, 4, 6]}
    for name, expected in lines.items():
        assert [record.line for record in read(tmp_path / name, SAVED[name])] == expected
    assert read(tmp_path / "a.parquet", SAVED["rows.parquet"])[2].place == f"{tmp_path}/a.parquet, row 3"


@pytest.mark.parametrize("seed", range(8))
def test_the_rows_do_not_depend_on_where_the_blocks_end(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(decoding, "_CHUNK", rng.randint(1, 40))
    texts = ["".join(rng.choices('ab ,"\\\n{}[]é😀', k=rng.randint(0, 60))) for _ in range(30)]
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    nested = [{"id": [True, -1.5e-3, {"a": None}], "text": text} for text in texts]
    assert [record.values for record in read(tmp_path / "a.csv", table(rows))] == rows
    assert [record.values for record in read(tmp_path / "a.json", json.dumps(nested))] == nested
    damaged, errors = jsonl(nested).splitlines(), []
    damaged[7] = damaged[7][: rng.randint(1, len(damaged[7]) - 1)]
    records = read(tmp_path / "a.jsonl", "\n".join(damaged), on_broken=errors.append)
    assert [record.values for record in records] == nested[:7] + nested[8:]
    assert [record.line for record in records] == [line for line in range(1, 31) if line != 8]
    assert len(errors) == 1 and "line 8, is not valid JSON" in str(errors[0])


def test_parquet_gives_nested_rows_as_json_does(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}]},
    ]
    assert [
        record.values for record in read(tmp_path / "a.parquet", parquet_bytes(rows), ["messages"])
    ] == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', "line 2, is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2, is not an object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1, .*'text' has two values"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1, has half of a"),
        ("a.json", '[{"text": "a"},\n', "inside its array"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3, has 3 fields, not 2"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2, has a quote that is not closed"),
        ("a.csv", "number,body\n1,a\n", "no column id or text. It has 'number', 'body'"),
        ("a.csv", "id,text\n1,caf\xe9\n".encode("cp1252"), "line 2, .*data.encoding"),
        ("a.parquet", SAVED["rows.parquet"][:-20], "not a readable Parquet file"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", parquet_bytes([{"body": "a"}]), "no column id or text. It has 'body'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"data.path: .*{name}.*{message}"):
        read(tmp_path / name, content)


def test_options_for_text(tmp_path):
    content = 'id\ttext\n1\t"Caf\xe9" it is\n'.encode("cp1252")
    records = read(tmp_path / "a.tsv", content, options=TextOptions("cp1252", "tab", quoted=False))
    assert records[0].values["text"] == '"Café" it is'
    assert isinstance(records[0].error("is odd."), BrokenRecord)


def test_prose_is_not_taken_for_records(tmp_path):
    (tmp_path / "a.txt").write_text('{"Hello," she said.}\n')
    assert file_format("data.path", tmp_path / "a.txt") is None


def test_folders_and_globs(tmp_path, caplog):
    names = ["a/part-2.jsonl", "a/part-10.jsonl.gz", "b/c.parquet"]
    for name in [*names, "README.md", "a/.hidden.jsonl", "b/dataset_info.json", "b/notes.docx"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert record_files("data.path", tmp_path) == [tmp_path / name for name in names]
    assert "skipped 1 file(s)" in caplog.text and "notes.docx" in caplog.text
    assert record_files("data.path", f"{tmp_path}/**/part-*") == [tmp_path / name for name in names[:2]]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        record_files("data.path", f"{tmp_path}/*.csv")


def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/shards").mkdir(parents=True)
    for typed in ("data/shard", "dta/rows.jsonl"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            record_files("data.path", typed)


def test_a_data_set_by_name(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    for split, rows in {"train": ROWS[:2], "validation": ROWS[2:]}.items():
        (tmp_path / "repository").mkdir(exist_ok=True)
        (tmp_path / "repository" / f"{split}.jsonl").write_text(jsonl(rows))
    load, asked = datasets.load_dataset, []

    def load_from_the_folder(name, config, split):
        asked.append((name, config))
        return load(str(tmp_path / "repository"), split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", load_from_the_folder)

    def rows_of(key, name):
        return [
            row.values for file in record_files(key, name) for row in read_records(key, file, ["id", "text"])
        ]

    assert rows_of("data.path", "someone/stories") == ROWS[:2]
    assert rows_of("data.val_path", "someone/stories") == ROWS[2:]
    assert rows_of("data.path", "someone/stories:short@validation") == ROWS[2:]
    assert asked[-1] == ("someone/stories", "short")
    with pytest.raises(ValueError, match=r"data\.path: someone/stories@dev .*could not be loaded"):
        record_files("data.path", "someone/stories@dev")
