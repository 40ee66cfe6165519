"""The benchmark against the peers, at toy size."""

import json
import sys

import pytest
import torch

from benchmarks.peers import __main__ as command
from benchmarks.peers import updates
from benchmarks.peers.figures import Figure, in_turn
from benchmarks.peers.plot import draw


@pytest.mark.long
def test_every_row_gives_figures_and_a_missing_peer_gives_none(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_optimizer", None)
    command.main(["--toy", "--json", str(tmp_path / "figures.json")])
    figures, printed = json.loads((tmp_path / "figures.json").read_text())["figures"], capsys.readouterr().out
    assert {figure["row"] for figure in figures} == set(command.ROWS)
    for figure in figures:
        assert len(figure["ours"]) == len(figure["theirs"])
        assert bool(figure["ours"]) != bool(figure["skipped"])
        assert all(value > 0 for value in figure["theirs"])
    assert printed.count("skipped: pytorch_optimizer is not installed") == 5
    assert " met " not in printed and "MISSED" not in printed
    drawn = [f for f in figures if f["at_most"] and f["ours"] and not f["row"].startswith("more_")]
    assert draw(figures).count("<circle") == len(drawn) > 0


def test_the_peer_of_dgc_makes_the_same_step():
    models = []
    for build in (updates.our_dgc, updates.dgc_on_topk):
        torch.manual_seed(0)
        models.append(updates.weights([(50_000,)], "cpu"))
        update = build(models[-1])
        for _ in range(3):
            update()
    torch.testing.assert_close(models[0][0], models[1][0], rtol=0, atol=1e-8)


def test_variants_rotate_and_a_ratio_is_the_median_of_the_rounds():
    order = []
    times = in_turn({name: lambda name=name: order.append(name) or len(order) for name in "ab"}, 3, warm_up=1)
    assert ("".join(order), times) == ("abbaabba", {"a": [4, 5, 8], "b": [3, 6, 7]})
    line = Figure("work", "peer", times["a"], times["b"], at_most=1.1).line()
    assert "1.14 [0.83, 1.33]" in line and "MISSED" in line


def test_reuse_starts_python_again_with_the_allocator_set(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.check=0")
    monkeypatch.setattr(command.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(command.os, "execve", lambda *arguments: sys.exit(arguments))
    with pytest.raises(SystemExit) as ended:
        command.main(["ema", "--reuse"])
    _, arguments, environment = ended.value.args
    assert arguments[1:] == ["-m", "benchmarks.peers", "ema", "--reuse"]
    assert environment["GLIBC_TUNABLES"] == f"glibc.malloc.check=0:{command.REUSE}"
