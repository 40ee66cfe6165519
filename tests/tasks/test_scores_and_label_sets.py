"""task=regression and multi-label classification: their labels as people write them, and their losses."""

import json
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tasks.classification import Classification
from tasks.data.labelled_text import LabelledText
from tasks.data.records import read_records
from tasks.regression import Regression


def read(tmp_path, cells, name="a.tsv", **options):
    """The data module of a table with one row for each of ``cells``, and its targets."""
    if name.endswith(".tsv"):
        lines = ["text\tlabel", *(f"t{number}\t{cell}" for number, cell in enumerate(cells))]
    else:
        lines = [json.dumps({"text": f"t{number}", "label": cell}) for number, cell in enumerate(cells)]
    (tmp_path / name).write_text("\n".join(lines), encoding="utf-8")
    return loaded(tmp_path / name, **options)


def loaded(path, **options):
    data = LabelledText(path, **{"val_fraction": 0, "batch_size": 500, **options})
    data.setup("fit")
    [(_, targets)] = data.loader(data.parts["train"])
    return data, targets


SPELLINGS = {
    "3,5": 3.5,
    "3.5": 3.5,
    "0,125": 0.125,
    ".5": 0.5,
    "+3": 3,
    "-100": -100,
    "\u22122,5": -2.5,
    "2.5-": -2.5,
    "(2.5)": -2.5,
    "1,5E-03": 0.0015,
    "1.234,5": 1234.5,
    "1,234.5": 1234.5,
    "1\u202f234,5": 1234.5,
    "1'234.5": 1234.5,
    "1,23,456": 123456,
    "45 %": 0.45,
    "$3.50": 3.5,
    "3,50 €": 3.5,
    "'7": 7,
    "\uff13.\uff15": 3.5,
}


def test_numbers_as_people_save_them(tmp_path):
    _, targets = read(tmp_path, SPELLINGS, regression=True)
    assert targets.dtype == torch.float32 and targets.tolist() == pytest.approx(list(SPELLINGS.values()))


@pytest.mark.parametrize(("group", "mark"), [(",", "."), (".", ","), (" ", ","), ("", ",")])
def test_a_column_in_one_locale_is_read_back(tmp_path, group, mark):
    choices = random.Random(0)
    texts = [
        f"{choices.uniform(-1, 1) * 10 ** choices.randrange(8):,.{choices.randrange(4)}f}" for _ in range(300)
    ]
    cells = [text.translate(str.maketrans({",": group, ".": mark})) for text in texts]
    expected = [float(text.replace(",", "")) for text in texts]
    assert read(tmp_path, cells, regression=True)[1].tolist() == pytest.approx(expected, rel=1e-6)


def test_a_row_of_totals_is_reported(tmp_path, caplog):
    read(tmp_path, ["1,5", "2", "3", "4", "9"], regression=True)
    assert not caplog.text
    read(tmp_path, ["1,5", "2", "3", "4", "10,5"], regression=True)
    assert "line 6 is the sum of the others" in caplog.text


def test_an_ambiguous_number_is_not_guessed_silently(tmp_path, caplog):
    with pytest.raises(ValueError, match=r"line 3 .*'1,234'.* 1234 .* 1.234 .*data\.decimal"):
        read(tmp_path, ["2", "1,234"], regression=True)
    with pytest.raises(ValueError, match=r"data\.decimal"):
        read(tmp_path, ["2.5", "2,5", "1.234"], regression=True)
    assert read(tmp_path, ["2", "1,250"], regression=True, decimal="comma")[1].tolist() == [2, 1.25]
    assert read(tmp_path, ["2", "1.250"], regression=True)[1].tolist() == [2, 1.25]
    assert "set data.decimal=comma" in caplog.text


@pytest.mark.parametrize(
    ("trained", "held_out", "expected"),
    [
        ("2,5", ["1.250", "1,250"], [1250, 1.25]),
        ("2.5", ["1,250"], [1250]),
        ("2,5", ["1.250", "0.5"], [1.25, 0.5]),
    ],
)
def test_held_out_scores_that_show_no_decimal_mark_take_the_trained_one(
    tmp_path, trained, held_out, expected
):
    (path := tmp_path / "val.tsv").write_text("text\tlabel\n" + "".join(f"v\t{cell}\n" for cell in held_out))
    data, _ = read(tmp_path, ["1", trained], regression=True, val_path=path)
    assert data.parts["val"].targets.tolist() == expected
    later = LabelledText(tmp_path / "gone.tsv", regression=True, val_path=path)
    later.load_state_dict(data.state_dict())
    later.setup("validate")
    assert later.parts["val"].targets.tolist() == expected


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("a.csv", "text,label\np,a\nq,b"),
        ("a.jsonl", '{"text": "p", "label": "a"}\n{"text": "q", "label": "b"}'),
    ],
)
def test_a_markdown_fence_is_no_row(tmp_path, name, rows):
    (path := tmp_path / name).write_text(f"\n```{path.suffix[1:]}\n{rows}\n```\n\n")
    assert loaded(path, multi_label=True)[1].tolist() == [[1, 0], [0, 1]]
    records = list(read_records("data.path", path, ["text"]))
    assert [record.values["text"] for record in records] == ["p", "q"]
    assert "q" in path.read_text().split("\n")[records[-1].line - 1]


def test_json_keeps_numbers_as_written_and_ignores_faults_in_other_columns(tmp_path):
    row = '{{"text": "{0}", "label": {0}, "note": 1, "note": "\\ud83d"}}\n'
    (path := tmp_path / "a.jsonl").write_text(row.format("1.10") + row.format("1.1"))
    assert loaded(path)[0].labels == ["1.1", "1.10"]
    path.write_text('{"text": "p", "label": "a", "label": "b"}')
    with pytest.raises(ValueError, match="line 1, has the key label twice"):
        loaded(path, multi_label=True)


@pytest.mark.parametrize(
    "cell", ["n/a", "nan", "inf", "1e99", "1,2,3", "3/5", "#DIV/0!", "1 2", "2024-01-02"]
)
def test_what_is_no_score_is_refused_with_its_line(tmp_path, cell):
    with pytest.raises(ValueError, match=r"a\.tsv, line 3 has the label"):
        read(tmp_path, ["1", cell], regression=True)


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["0.2", "4.6", "5.0"], "task=regression"),
        (["0,2", "4,6", "5"], "task=regression"),
        (range(0, 100, 7), "task=regression"),
        (["a", "b", "a, b"], "task.multi_label=true"),
        (range(77), None),
        (["-1", "0.0", "1.0"], None),
        (["arts, crafts", "sport"], None),
    ],
)
def test_classes_that_look_like_scores_or_sets_get_a_warning(tmp_path, caplog, cells, advice):
    read(tmp_path, [*cells, *cells])
    assert advice in caplog.text if advice else not caplog.text


MULTI_HOT = [[1, 1, 0], [0, 0, 1], [0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("a.tsv", ["a, b", "c", "", "c,a,a"], {}),
        ("a.tsv", ["a;b;", "c", "", "a; c"], {}),
        ("a.tsv", ["a b", "c", "", "a c"], {"label_separator": " "}),
        ("a.tsv", ["['a', 'b']", "['c']", "[]", "['a' 'c']"], {}),
        ("a.tsv", ["('a', 'b')", "('c',)", "()", "('a', 'c')"], {}),
        ("a.tsv", ["{'b', 'a'}", "{c}", "set()", "{a,c}"], {}),
        ("a.jsonl", [["a", "b"], "c", [], ["a", "c"]], {}),
        ("a.jsonl", [[0, 1], [2], None, [0, 2]], {}),
        ("a.jsonl", MULTI_HOT, {"labels": ["a", "b", "c"]}),
        ("a.tsv", ["[1. 1. 0.]", "[0. 0. 1.]", "[0. 0. 0.]", "[1. 0. 1.]"], {}),
    ],
)
def test_every_way_to_list_labels_gives_the_same_targets(tmp_path, name, cells, options):
    data, targets = read(tmp_path, cells, name, multi_label=True, **options)
    assert targets.tolist() == MULTI_HOT and data.labels in (["a", "b", "c"], ["0", "1", "2"])


def test_labels_with_an_unknown_separator_are_reported(tmp_path, caplog):
    read(tmp_path, ["a, b", "(c)"] * 2, multi_label=True)
    assert not caplog.text
    read(tmp_path, ["a b", "c"] * 2, multi_label=True)
    assert "data.label_separator" in caplog.text


def test_labels_in_parquet_lists_and_in_columns_of_their_own(tmp_path):
    (path := tmp_path / "a.csv").write_text("c,text,a,b\n0,p,1,TRUE\n1.0,q,0,\n0,r,no,0\nx,s,yes,0\n")
    data, targets = loaded(path, multi_label=True, label_column=["a", "b", "c"])
    assert targets.tolist() == MULTI_HOT and data.labels == ["a", "b", "c"]
    assert loaded(path, multi_label=True, label_column=["a", "b"], labels=["A", "z"])[0].labels == ["A", "z"]
    with pytest.raises(ValueError, match="the column a would be called B"):
        loaded(path, multi_label=True, label_column=["a", "b"], labels=["B", "a"])
    path.write_text("text,a,b\np,1,-1\n")
    with pytest.raises(ValueError, match="line 2, has '-1' for b"):
        loaded(path, multi_label=True, label_column=["a", "b"])
    with pytest.raises(ValueError, match=r"line 3.*line 2.*data\.label_separator"):
        read(tmp_path, ["a,b", "a;b"], multi_label=True)
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    table = pyarrow.table({"text": list("pqrs"), "label": [["a", "b"], ["c"], [], ["a", "c"]]})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert loaded(tmp_path / "a.parquet", multi_label=True)[1].tolist() == MULTI_HOT
    with pytest.raises(ValueError, match=r"row 1, has several values.*task\.multi_label=true"):
        loaded(tmp_path / "a.parquet")


def validated(trainer, task, inputs, targets):
    """The metrics over batches of unequal sizes."""
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, targets), batch_size=3)
    return trainer().validate(task, loader, verbose=False)[0]


def test_regression_logs_the_errors_over_all_samples(trainer):
    outputs, targets = torch.randn(7, 1), torch.tensor([-100, *range(6)]).float()
    expected = {
        "val_loss": functional.mse_loss(outputs[:, 0], targets).item(),
        "val_mae": functional.l1_loss(outputs[:, 0], targets).item(),
    }
    task = Regression(nn.Identity())
    assert validated(trainer, task, outputs, targets) == pytest.approx(expected)
    assert task.predict_step(outputs[:1]) == [{"score": outputs[0].item()}]
    with pytest.raises(ValueError, match="one output for each target"):
        task.validation_step((torch.randn(7, 7), targets), 0)


def test_multi_label_and_soft_target_metrics(trainer):
    logits = torch.tensor([[2.0, 1, -1], [1, -1, 1], [-1, -1, -1], [-1, 1, -1]])
    targets = torch.tensor(MULTI_HOT).float()
    task = Classification(nn.Identity(), ["a", "b", "c"], multi_label=True)
    loss = -(targets * logits.sigmoid().log() + (1 - targets) * (-logits).sigmoid().log()).mean().item()
    expected = {"val_loss": loss, "val_accuracy": 0.5, "val_f1": (1 + 2 / 3 + 1 + 0) / 4}
    assert validated(trainer, task, logits, targets) == pytest.approx(expected)
    assert [row["labels"] for row in task.predict_step(logits)] == ["a|b", "a|c", "", "b"]
    with pytest.raises(ValueError, match="0 or 1 for each class"):
        task.validation_step((logits, torch.zeros(4).long()), 0)
    soft = torch.rand(4, 3).softmax(-1)
    found = validated(trainer, Classification(nn.Identity()), logits, soft)["val_loss"]
    assert found == pytest.approx(-(soft * logits.log_softmax(-1)).sum(-1).mean().item())
