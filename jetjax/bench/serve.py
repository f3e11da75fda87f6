"""`batch` through the server: a streaming client for each request, in another process."""

import asyncio
import dataclasses
import json
import socket
import statistics
import sys
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from jetjax.bench import clients
from jetjax.bench.workloads import Workload
from jetjax.config import EngineConfig
from jetjax.extras import require_extra
from jetjax.model.params import Params
from jetjax.model.tokenizer import wrap_backend
from jetjax.runtime.buckets import next_power_of_two
from jetjax.runtime.process import share_the_interpreter

HEADER = "server              tok/s  first token, ms: median    p99  between blocks: median    p99"


class Result(NamedTuple):
    workload: str
    tokens_per_second: float  # The median of the runs.
    first_token_seconds: list[float]  # The median and the 99th percentile, over all runs.
    between_blocks_seconds: list[float]

    def row(self) -> str:
        first, between = (1e3 * np.array(each) for each in self[2:])
        return (
            f"{self.workload:<16}{self.tokens_per_second:>9,.0f}{first[0]:>25.0f}{first[1]:>7.0f}"
            f"{between[0]:>24.1f}{between[1]:>7.1f}"
        )


def measure_server(params: Params, workload: Workload, backend: Any, runs: int) -> Result:
    """Times a warm server from the first request to the last byte. Its first run does not count."""
    require_extra("serve", "fastapi", "jetjax bench serve")
    longest = workload.prompt_tokens[1] + workload.new_tokens[1]
    pages = next_power_of_two(workload.requests * (longest // EngineConfig.page_size + 2))
    limits = EngineConfig(
        max_sequences=workload.requests, max_length=longest, num_pages=pages, backend=backend
    )
    timed = asyncio.run(_run(with_a_tokenizer(params), limits, workload, runs))[1:]
    arrivals = [times for run in timed for times in run["arrivals"]]
    first, between = [times[0] for times in arrivals], np.concatenate([*map(np.diff, arrivals)])
    return Result(
        workload="serve",
        tokens_per_second=statistics.median(run["tokens"] / run["seconds"] for run in timed),
        first_token_seconds=np.percentile(first, [50, 99]).tolist(),
        between_blocks_seconds=np.percentile(between, [50, 99]).tolist(),
    )


async def _run(params: Params, limits: EngineConfig, workload: Workload, runs: int) -> list[Any]:
    from jetjax.server.running import ServerConfig, open_server

    config, results = ServerConfig(name="bench"), []
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener, share_the_interpreter():
        async with open_server(lambda: params, limits, config, listener) as (server, service):
            await service.warm_up()
            running = asyncio.create_task(server.serve([listener]))
            for run in range(1 + runs):
                bodies = [
                    {
                        "prompt": prompt,
                        "max_tokens": own.max_tokens,
                        "seed": own.seed,
                        "temperature": 1,
                    }
                    for prompt, own in zip(*workload.sample(run, params.config), strict=True)
                ]
                results.append(await _call(listener.getsockname()[1], bodies))
            server.should_exit = True
            await running
    return results


async def _call(port: int, bodies: list[dict[str, Any]]) -> Any:
    pipe = asyncio.subprocess.PIPE
    command = (sys.executable, "-I", clients.__file__, str(port))
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    output, _ = await process.communicate(json.dumps(bodies).encode())
    if process.returncode:
        raise ValueError("the server's clients failed")
    return json.loads(output)


def with_a_tokenizer(params: Params) -> Params:
    """`params` with a word for each id if it has no tokenizer, so that text is made and sent."""
    if params.tokenizer is not None:
        return params
    words = {f"w{token}": token for token in range(params.config.vocab_size)}
    tokenizer = wrap_backend(tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")))
    return dataclasses.replace(params, tokenizer=tokenizer)
