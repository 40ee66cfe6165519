"""command=report, on run folders that are written by hand, and the timeline that a run leaves for it."""

import csv
import json
import re
from html import unescape

import pytest

from trainer.app.commands.report import report
from trainer.app.commands.report.run import Run
from trainer.app.config.saved import SavedConfig
from trainer.app.run.folder import RunFolder
from trainer.chain import Refused


def write_run(path, loss, timeline=None, **changes):
    path.mkdir(parents=True)
    config = {
        "task": {},
        "seed": 0,
        "optimizer": {"lr": 0.1},
        "strategy": {},
        "checkpoint": {"mode": "min"},
    } | changes
    RunFolder(path).write_saved_config(SavedConfig(config, [], {}, str(path)))
    (path / "summary.json").write_text(json.dumps({"status": "finished", "step": 20, "seconds": 8}))
    (path / "metrics.csv").write_text(f"step,lr,tokens,val_loss\n10,0.1,100,\n15,,,9\n20,0.1,300,{loss}\n")
    if timeline:
        (path / "timeline.csv").write_text(f"step,bytes_sent,seconds\n{timeline}\n")
    return Run.read(RunFolder(path), path.name)


def legend(path):
    entries = re.search('class="legend">(.*?)</p>', path.read_text())[1]
    return [unescape(entry) for entry in re.findall("</i>(.*?)</span>", entries)]


def test_curves_are_named_by_what_differs_and_the_best_comes_first(tmp_path):
    for job, (lr, loss) in enumerate([(0.1, 3), (0.2, 1), (0.2, 2), (0.3, "nan")]):
        write_run(tmp_path / str(job), loss, optimizer={"lr": lr})
    report(str(tmp_path), [])
    names = ["0.2 (1) (best)", "0.2 (2)", "0.1", "0.3"]
    assert legend(tmp_path / "report.html") == [f"optimizer.lr={name}" for name in names]
    results, health = (tmp_path / "report.html").read_text().split("<details><summary>Health")
    assert set(re.findall(r"<figcaption>(\w+)", results)) == {"val_loss"} and "<figcaption>lr" in health
    assert re.findall(r'<figure class="by-(\w+)', results) == ["step", "tokens", "seconds"]


@pytest.mark.parametrize("named", [["[a,x/b]"], ["a", "x/b"], ["'a,x/b'"], ["['[a]','x/*']"]], ids=str)
def test_any_runs_are_compared(tmp_path, monkeypatch, named):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a", 10, checkpoint={"mode": "max"}, strategy={"ema": {"decay": 0.9}}, seed="<b>")
    write_run(tmp_path / "x/b", 12, checkpoint={"mode": "max"})
    write_run(tmp_path / "c", 1)
    report("", [f"run={value}" for value in named])
    page = tmp_path / "a/comparison.html"
    assert legend(page) == ["blocks=none, seed=0 (best)", "blocks=ema, seed=<b>"]
    assert "seed=<b>" not in page.read_text()
    report("", ["run=[a,c]"])
    assert "(best)" not in page.read_text()
    with pytest.raises(Refused, match="run: d is not a folder"):
        report("", ["run=[a,d]"])
    write_run(tmp_path / "e (1)", 1, seed=7)
    report("", ["run='[a,e (1)]'"])
    assert "seed=7" in page.read_text()


def test_a_diverged_job_does_not_set_the_scale(tmp_path):
    for job, loss in enumerate([1, 2, 5000]):
        write_run(tmp_path / str(job), loss, seed=job)
    report(str(tmp_path), [])
    page = (tmp_path / "report.html").read_text()
    assert "val_loss <small>(1 of 3 go above the chart)" in page and ">8</text>" in page


def test_a_metric_is_placed_between_the_logged_totals(tmp_path):
    run = write_run(tmp_path / "a", 1, timeline="10,50,1\n20,50,5")
    expected = {"step": [15, 20], "tokens": [200, 300], "seconds": [3, 5], "bytes_sent": [50, 50]}
    assert {axis: [x for x, _ in run.curve("val_loss", axis)] for axis in expected} == expected
    assert write_run(tmp_path / "old", 1).curve("val_loss", "seconds") == [(6, 9), (8, 1)]


@pytest.mark.long
def test_the_timeline_continues_across_a_resume(project):
    options = ["trainer.max_steps=6", "trainer.devices=2", "trainer.log_every_n_steps=2"]
    project.toy("run", *options, event="3 0 self SIGTERM", code=143)
    project.run("resume=run")
    with (project.path / "run/timeline.csv").open() as file:
        rows = {int(row["step"]): row for row in csv.DictReader(file)}
    seconds = [float(row["seconds"]) for row in rows.values()]
    assert {2, 4, 6} <= rows.keys() and seconds == sorted(set(seconds))
    per_step = project.summary("run")["bytes_sent_per_step"]
    assert [int(row["bytes_sent"]) / step for step, row in rows.items()] == pytest.approx(
        [per_step] * len(rows), rel=0.05
    )
