"""Every block trains, saves and resumes on a device that is not the CPU, under NCCL's rules."""

import pytest

from tests.device import collectives, stand_in
from tests.device.cases import CARRIED
from tests.device.training import assert_one_model, check_case
from tests.processes import on_ranks


def on_the_stand_in(case, folder):
    device = stand_in.install()
    collectives.install()
    return check_case(case, [device] * case.ranks, collectives.BACKEND, folder, tolerance=1e-4)


@pytest.mark.parametrize("case", CARRIED, ids=str)
def test_a_run_matches_the_cpu_and_resumes_bit_for_bit(case, tmp_path):
    assert_one_model(on_ranks(case.ranks, on_the_stand_in, case, tmp_path))
