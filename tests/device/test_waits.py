"""The host must run ahead of the device, so that it loads the next batch while the device computes."""

import pytest

from tests.device import collectives, stand_in
from tests.device.training import regroup
from tests.device.waits import assert_the_host_runs_ahead, events_of_a_step
from tests.processes import on_ranks


def one_step(ranks, folder):
    device = stand_in.install()
    collectives.install()
    regroup(collectives.BACKEND, folder)
    return events_of_a_step([device] * ranks, stand_in.on_each_wait, folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_waits_at_most_once_and_never_after_its_update(ranks, tmp_path):
    for events in on_ranks(ranks, one_step, ranks, tmp_path):
        assert_the_host_runs_ahead(events)
