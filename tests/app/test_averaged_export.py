"""A model under spectral norm, through the command line: two ranks, a resume, and an export."""

import pytest
import torch
from safetensors.torch import load_file

MODEL = """
from torch.nn.utils import parametrizations, spectral_norm

from tasks.toy import Net


class Normalized(Net):
    def __init__(self, features, width, dropout):
        super().__init__(features, width, dropout)
        parametrizations.spectral_norm(self.layers[0][0])
        spectral_norm(self.layers[1][0])
"""
# At this width, a rank's residuals are large enough to be streamed into the checkpoint.
RUN = ["model._target_=tasks.normalized.Normalized", "model.width=128", "trainer.devices=2"]
RUN += ["+strategy=[dgc,ema]", "strategy.dgc.min_numel=100"]
RUN += ["trainer.max_steps=6", "trainer.val_check_interval=3", "checkpoint.every_n_steps=3"]


@pytest.mark.long
def test_the_export_is_normalized_and_the_run_resumes_exactly(project):
    project.write("tasks/normalized.py", MODEL)
    project.toy("run", *RUN)
    project.run("resume=run/checkpoints/step-3.ckpt", "hydra.run.dir=again")
    project.assert_same_run("run", "again")
    project.run("command=export", "run=run")
    exported, live = load_file(project.path / "run/export/model.safetensors"), project.checkpoint("run")
    for prefix, names in (
        ("layers.0.0.parametrizations.weight.", ("original", "0._u", "0._v")),
        ("layers.1.0.weight_", ("orig", "u", "v")),
    ):
        weight, left, right = (exported[prefix + name] for name in names)
        assert not torch.equal(weight, live["state_dict"][f"model.{prefix}{names[0]}"])
        largest = float(torch.linalg.matrix_norm(weight, ord=2))
        assert float(left @ weight @ right) == pytest.approx(largest, rel=1e-3)
