import shutil

import pytest

from tests.device import stand_in


@pytest.fixture(autouse=True)
def _compiled_device():
    if not shutil.which(stand_in.COMPILER):
        pytest.skip(f"the stand-in device needs a C++ compiler, and {stand_in.COMPILER} was not found")
    stand_in.library()
