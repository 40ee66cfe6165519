"""A resumed sweep compares only jobs that saw the same data."""

import pytest

from tests.app.running import TOY

DATA = """
from pathlib import Path
import torch
from tasks.toy import Data, Noisy

class FromFiles(Data):
    def train_dataloader(self):
        rows = Noisy(self.size, int(Path("train").read_text()), 0.1)
        return torch.utils.data.DataLoader(rows, **self.options)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(Noisy(7, int(Path("val").read_text()), 0.1), batch_size=4)
"""
SWEEP = ["-m", *TOY, "data._target_=from_files.FromFiles", "hydra.sweep.dir=sweep", "resume=auto"]


@pytest.mark.parametrize(("name", "kind", "devices"), [("train", "training", 2), ("val", "validation", 1)])
@pytest.mark.long
def test_finished_and_stopped_jobs_notice_changed_data(project, name, kind, devices):
    project.write("from_files.py", DATA)
    project.write("train", "1")
    project.write("val", "1")
    sweep = [*SWEEP, "trainer.max_steps=2,5", f"trainer.devices={devices}"]
    project.run(*sweep, event="4 0 launcher SIGTERM", code=143)
    before = project.files("sweep/0"), project.files("sweep/1")

    project.write(name, "2")
    text = project.run(*sweep, code=2).text
    assert text.count(f"The {kind} data has changed") == 2
    assert "0    failed  -" in text and "1    failed  -" in text
    assert (project.files("sweep/0"), project.files("sweep/1")) == before
    allowed = project.run(*sweep[:-2], "trainer.max_steps=2", sweep[-1], "checkpoint.allow_changed_data=true")
    assert "although its data has changed" in allowed.text

    project.write(name, "1")
    text = project.run(*sweep).text
    assert "has changed" not in text and "Finished earlier, and kept." in text
    assert project.files("sweep/0") == before[0] and project.summary("sweep/1")["step"] == 5
