"""Runs the manual's example on two actors, and kills one of them in mid-job.

It starts Ray, so it is only for `test_actors.py`, which cuts it off from the network.
"""

import os
import re
import signal
import socket
from pathlib import Path

import ray
import ray.dashboard.agent
import ray.dashboard.utils

assert [name for _, name in socket.if_nameindex()] == ["lo"]
assert (Path.home() / "ray_bootstrap_config.yaml").exists()
FOLDER = Path.cwd()


def load_in_actor():
    """Also notes each process that takes a batch, and kills the first that completes row 24."""
    import jetjax.ray_data

    complete = jetjax.ray_data.Generator.complete

    def complete_or_die(generator, batch):
        (FOLDER / f"actor-{os.getpid()}").touch()
        result = complete(generator, batch)
        if 24 in batch["id"].to_pylist() and not (FOLDER / "killed").exists():
            (FOLDER / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    jetjax.ray_data.Generator.complete = complete_or_die
    return jetjax.load("demo")


# Ray gives its agent 15 seconds to start, which is too little to compile the agent's modules too.
ray.dashboard.utils.get_all_modules(ray.dashboard.utils.DashboardAgentModule)
ray.init(address="local", include_dashboard=False, num_cpus=4, num_gpus=2)
page = (Path(__file__).parents[2] / "docs/clusters.md").read_text("utf-8")
[example] = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
example = example.replace('"JetLM/SDAR-4B-Chat", cfg,', "model, cfg, batch_size=3,")
exec(example, {"model": load_in_actor})
ray.shutdown()
