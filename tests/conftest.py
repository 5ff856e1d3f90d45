import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.pretend_gpu import installed
from tests.support import SHARED, Project

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Test processes run side by side, and threads that wait for a busy core spin.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory, with its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STREAMRUN_CACHE", str(tmp_path / "cache"))
    return Project(tmp_path)


@pytest.fixture
def pretend_gpu():
    """Makes `device: cuda` run on the CPU, under CUDA's rules."""
    with installed() as gpu:
        yield gpu


@pytest.fixture
def shared():
    """The folder of public data sets and example experiments."""
    if not (SHARED / "data").is_dir():
        pytest.skip(f"the public data sets are not at {SHARED}; set STREAMRUN_SHARED")
    return SHARED
