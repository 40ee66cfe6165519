"""What runs inside the jobs, beside the product."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytorch_lightning as pl

from trainer.app.config.schema import ClusterSettings, TrainerSettings
from trainer.app.launch import topology
from trainer.app.launch.rendezvous import find_launch_environment
from trainer.engine.callbacks.supervisor import Supervisor

PAUSED_STEP = 3


class WaitForSignal(pl.Callback):
    """On a job's first start, holds one step until the signal has come, and then lets it end."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == PAUSED_STEP and "SLURM_RESTART_COUNT" not in os.environ:
            Path(f"paused-{trainer.global_rank}").write_text(os.environ["SLURM_JOB_ID"])
            (supervisor,) = (each for each in trainer.callbacks if isinstance(each, Supervisor))
            while not supervisor.requests.received:
                time.sleep(0.1)


class NotePlacement(pl.Callback):
    """Also notes the GPU that this rank would take, if the devices that SLURM gave it were real."""

    def on_train_start(self, trainer, module):
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        settings = SimpleNamespace(trainer=TrainerSettings(), cluster=ClusterSettings())
        launch = find_launch_environment(settings.cluster, 1)
        with mock.patch.object(topology, "count_gpus", return_value=len(visible)):
            layout = topology.plan_topology(
                settings, launch, trainer.strategy.ranks.all_gather_object(launch.node)
            )
        gpu = int(visible[layout.device(trainer.local_rank).index])
        Path(f"placement-{trainer.global_rank}.json").write_text(json.dumps([launch.node, gpu, len(visible)]))
