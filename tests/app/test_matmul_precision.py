"""``trainer.matmul_precision``."""

import logging

import pytest
import torch

from trainer.app.build import matmul_precision
from trainer.app.config.schema import Settings
from trainer.app.run.resume import differences

TASK = """
import torch
from tasks.toy import Task

class Telling(Task):
    def validation_step(self, *args):
        print("precision is", torch.get_float32_matmul_precision(), flush=True)
        super().validation_step(*args)
"""


def test_it_holds_in_training_and_in_evaluation(project):
    project.write("telling.py", TASK)
    keys = ["task._target_=telling.Telling", "trainer.max_steps=1", "trainer.matmul_precision=high"]
    assert "precision is high\n" in project.toy("run", *keys).text
    assert "precision is high\n" in project.run("command=eval", "run=run").text


def test_a_config_from_before_the_key_has_not_changed():
    before = {"strategy": {}, "trainer": {"devices": 1}}
    for value, changes in (("highest", {}), ("high", {"trainer.matmul_precision": ("highest", "high")})):
        now = {"strategy": {}, "trainer": {"devices": 1, "matmul_precision": value}}
        assert differences(before, now) == changes


@pytest.mark.parametrize(
    ("has_tf32", "strategy", "lines"), [(True, {}, 1), (True, {"amp": {}}, 0), (False, {}, 0)]
)
def test_a_gpu_with_unused_tf32_is_mentioned_once(monkeypatch, caplog, has_tf32, strategy, lines):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_tf32_supported", lambda: has_tf32)
    matmul_precision._advise_tf32.cache_clear()
    with caplog.at_level(logging.INFO, "trainer"):
        for _ in range(2):
            matmul_precision.set_matmul_precision(Settings(data={}, task={}, optimizer={}, strategy=strategy))
    assert caplog.text.count("trainer.matmul_precision=high") == lines
