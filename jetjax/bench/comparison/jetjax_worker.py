"""jetjax's side of the comparison. `run.py` describes what a worker reads and writes."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jetjax
from jetjax.runtime.background import wait_until_quiet
from jetjax.runtime.compilations import watch_compilations

# An engine of the usual size, so that a workload's speed does not depend on which others run.
_FEWEST_SEQUENCES = 128


def answers(start: dict[str, Any], calls: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    float8: Any = "fp8" if start["float8"] else None
    params = jetjax.init(start["model"], quantize=float8)
    config = jetjax.EngineConfig(
        max_sequences=max(start["max_sequences"], _FEWEST_SEQUENCES),
        max_length=start["max_length"],
        num_pages=start["num_pages"],
        backend=start["backend"],
        cache_dtype=float8,
    )
    with jetjax.Engine(params, config) as engine:
        engine.warm_up_for([engine.process_requests(*_arguments(c)) for c in start["warm_up"]])
        wait_until_quiet()
        yield {"ready_at": time.time()}
        for call in calls:
            with watch_compilations() as compiled:
                started = time.perf_counter()
                completions = engine.generate(*_arguments(call), progress=False)
                seconds = time.perf_counter() - started
                wait_until_quiet()  # The other engine's turn is next.
            tokens = sum(len(completion.token_ids) for completion in completions)
            yield {"tokens": tokens, "seconds": seconds, "compilations": compiled.count}


def _arguments(call: dict[str, Any]) -> tuple[list[list[int]], jetjax.GenerationConfig]:
    return call["prompts"], jetjax.GenerationConfig(ignore_eos=True, **call["settings"])


if __name__ == "__main__":
    with open(int(sys.argv[2]), "w") as pipe:
        description = json.loads(Path(sys.argv[1], "start.json").read_text())
        for answer in answers(description, map(json.loads, sys.stdin)):
            print(json.dumps(answer), file=pipe, flush=True)
