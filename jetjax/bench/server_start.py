"""How long `jetjax serve` takes from the start of its process to its first answer."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jetjax
from jetjax.bench import clients
from jetjax.bench.grammar import with_tokenizer
from jetjax.bench.serve import with_a_tokenizer
from jetjax.bench.start import FIRST_CALL, environment_with_cache_in
from jetjax.extras import require_extra
from jetjax.model.loading import read_config

HEADER = "server's start    listening    ready  first block  first answer, seconds"


class ServerStart(NamedTuple):
    """Each time is counted from the start of the process."""

    workload: str
    listening_seconds: float  # The model is loaded, and its cache is allocated.
    ready_seconds: float
    first_block_seconds: float
    seconds: float  # The first request has all of its tokens.

    def row(self) -> str:
        return (
            f"{self.workload:<16}{self.listening_seconds:>11.1f}{self.ready_seconds:>9.1f}"
            f"{self.first_block_seconds:>13.1f}{self.seconds:>14.1f}"
        )


def measure_server_starts(
    model: Any, tokenizer: str | None, backend: str, shrink: int
) -> Iterator[ServerStart]:
    """Serves a checkpoint of random weights twice. The first server finds no programs on disk."""
    require_extra("serve", "fastapi", "jetjax bench serve-start")
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder, "model"))
        environment = environment_with_cache_in(folder, without=["JETJAX_API_KEY"])
        # A process of its own makes the weights, so that the card is empty again afterwards.
        command = [sys.executable, "-m", __name__, json.dumps([model, tokenizer, checkpoint])]
        own = environment | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        if (child := subprocess.run(command, env=own, capture_output=True, text=True)).returncode:
            raise ValueError(f"the checkpoint was not written: {child.stderr.strip()[-300:]}")
        [prompt], [config] = FIRST_CALL.shrunk(shrink).sample(0, read_config(checkpoint))
        body = {"prompt": prompt, "max_tokens": config.max_tokens, "temperature": 1}
        command = [sys.executable, "-m", "jetjax", "serve", checkpoint, "--port", "0"]
        for name in ("serve-cold", "serve-cached"):
            yield time_server(name, [*command, f"--engine=backend={backend}"], environment, body)


def time_server(
    name: str, command: list[str], environment: dict[str, str], body: dict[str, Any]
) -> ServerStart:
    """Sends `body` as soon as the server's log says that it is ready."""
    started, listening, line = time.perf_counter(), 0.0, ""
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            for line in server.stderr:
                seconds = time.perf_counter() - started
                listening = seconds if "listening at" in line else listening
                if ready := re.search(r"ready at .*:(\d+)", line):
                    arrivals, _ = clients.stream(int(ready[1]), body)
                    first, last = seconds + arrivals[0], seconds + arrivals[-1]
                    return ServerStart(name, listening, seconds, first, last)
        finally:
            server.kill()
    raise ValueError(f"the server did not start: {line.strip()[-300:]}")


def _write_checkpoint(model: Any, tokenizer: str | None, folder: str) -> None:
    params = jetjax.init(model)
    jetjax.export(
        with_tokenizer(params, tokenizer) if tokenizer else with_a_tokenizer(params), folder
    )


if __name__ == "__main__":
    _write_checkpoint(*json.loads(sys.argv[1]))
