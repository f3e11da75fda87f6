"""Runs the manual's example on two actors, and then a job in which one is killed.

It starts Ray, so it is only for `test_actors.py`, which cuts it off from the network.
"""

import os
import re
import signal
import socket
from pathlib import Path

import ray

import jetjax
from jetjax.ray_data import Generator

assert [name for _, name in socket.if_nameindex()] == ["lo"]
assert (Path.home() / "ray_bootstrap_config.yaml").exists()
FOLDER = Path.cwd()


class Doomed(Generator):
    """Notes each process that takes a batch, and kills the first to take the one with row 24."""

    def complete(self, batch):
        (FOLDER / f"actor-{os.getpid()}").touch()
        result = super().complete(batch)
        if 24 in batch["id"] and not (FOLDER / "killed").exists():
            (FOLDER / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result


ray.init(address="local", include_dashboard=False, num_cpus=4, num_gpus=2)
page = (Path(__file__).parents[2] / "docs/clusters.md").read_text("utf-8")
[example] = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
names = {}
exec(example.replace("JetLM/SDAR-4B-Chat", "demo"), names)
ray.data.read_parquet("questions.parquet").repartition(8).map_batches(
    Doomed,
    fn_constructor_args=("demo", names["cfg"]),
    fn_constructor_kwargs={"id_column": "id", "engine_config": jetjax.EngineConfig(num_pages=64)},
    compute=ray.data.ActorPoolStrategy(size=2),
    batch_size=3,
).write_parquet("after_a_kill")
ray.shutdown()
