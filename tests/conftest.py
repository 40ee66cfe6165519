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
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    yield
    os.environ.clear()
    os.environ.update(environment)
