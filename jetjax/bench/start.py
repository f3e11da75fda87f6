"""How long a new process takes from weights in memory to its first completion."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import jax

import jetjax
from jetjax.bench.workloads import Workload

HEADER = "start             seconds"
FIRST_CALL = Workload(1, (256, 256), (256, 256))


class Start(NamedTuple):
    workload: str
    seconds: float

    def row(self) -> str:
        return f"{self.workload:<16}{self.seconds:>9.1f}"


def measure_starts(model: Any, shrink: int) -> list[Start]:
    """Times a new process's first completion.

    Two processes share a new compilation cache: the first finds it empty.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = environment_with_cache_in(folder) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [sys.executable, "-m", __name__, json.dumps(model), str(shrink)]
        starts = []
        for name in ("cold", "cached"):
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode:
                raise ValueError(f"the {name} start failed: {child.stderr.strip()[-300:]}")
            starts.append(Start(name, float(child.stdout)))
        return starts


def environment_with_cache_in(folder: str, without: Collection[str] = ()) -> dict[str, str]:
    """The environment for a process that keeps its programs under `folder`, and nowhere else."""
    dropped = {"JAX_COMPILATION_CACHE_DIR", *without}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return kept | {"XDG_CACHE_HOME": folder}


def _time_first_call(model: Any, shrink: int) -> float:
    params = jax.block_until_ready(jetjax.init(model))
    call = FIRST_CALL.shrunk(shrink).sample(0, params.config)
    start = time.perf_counter()
    jetjax.generate(params, *call, progress=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_time_first_call(json.loads(sys.argv[1]), int(sys.argv[2])))
