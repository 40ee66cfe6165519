"""Names of version 0.1.0 that have left their module, or were renamed in a module that kept its path."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
from trainer.blocks.recompute.inputs import is_plain_object, rebuild
from trainer.blocks.recompute.planner.operations import Places, split_place
from trainer.blocks.recompute.planner.timeline import Way
from trainer.blocks.recompute.planner.trace import collector_paused
from trainer.engine.block_state import load_own_state
from trainer.engine.optimizer_state import hand_over
from trainer.engine.param_groups import apply_rate_scales
from trainer.engine.running.divergence import Diverged
from trainer.engine.sharded_saving import own_part

groups = [{"lr": 2.0, "lr_scale": 0.25}]
assert apply_rate_scales(groups) == [0.25] and groups == [{"lr": 0.5}]
assert split_place("blocks.0#0/gelu#0") == ("blocks.0", "gelu") and Way.AGAIN == 2
"""


def test_a_program_that_uses_only_the_earlier_names_runs():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
