import os

# Tests share a GPU between workers and with subprocesses.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

import jetjax
from tests.helpers import GOLDEN

jax.config.update("jax_num_cpu_devices", 4)  # For meshes.
ON_GPU = jax.default_backend() == "gpu"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def sdar():
    return jetjax.load(GOLDEN / "sdar", dtype="float32")


@pytest.fixture(scope="session")
def causal():
    """The same weights, read left to right."""
    return jetjax.load(GOLDEN / "sdar", dtype="float32", model_type="qwen3", block_length=1)


@pytest.fixture(scope="session")
def demo():
    return jetjax.load("demo", dtype="float32")


@pytest.fixture(params=["sdar", "causal"])
def either(request):
    return request.getfixturevalue(request.param)
