import logging
import os

# Tests run side by side, and bits depend on the number of threads.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"

import pytest


@pytest.fixture(autouse=True)
def _clean_process_state():
    environment = dict(os.environ)
    for package in ("pytorch_lightning", "lightning.pytorch"):
        logging.getLogger(package).setLevel(logging.ERROR)
    yield
    os.environ.clear()
    os.environ.update(environment)


def pytest_collection_modifyitems(items):
    # The pairs of blocks share one fixture that takes minutes. At the end of the queue they would be split
    # between the workers, each of which would compute it.
    items.sort(key=lambda item: item.path.name != "test_combinations.py")
