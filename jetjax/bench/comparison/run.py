"""Starts both engines' processes together, and times them one at a time.

A *worker* is one engine in a process of its own. Its arguments are a folder and a file descriptor.
The folder's `start.json` describes the engine and the calls to warm up with. Each line of standard
input is then a call to time, in JSON: its `prompts` as token ids, and its `settings` under the
names of `GenerationConfig`. The worker writes a line of JSON to the descriptor when it is warm, and
after each call.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jetjax.bench.comparison.workloads import Group, groups_of, is_exact, rounds_of
from jetjax.bench.workloads import Workload, random_prompt
from jetjax.model.config import ModelConfig
from jetjax.runtime import process

ENGINES = ("lmdeploy", "jetjax")
HEADER = "workload          LMDeploy, tok/s    jetjax   ratio"
_USABLE_SHARE = 0.92  # Of the card's memory. Each process also takes some for CUDA itself.
_EXIT_SECONDS = 5
_WARM_UP_TOKENS = 64  # Enough for every prompt to be prefilled before the first one ends.


class Comparison(NamedTuple):
    """A speed is None if its engine was left out or has failed."""

    workload: str
    lmdeploy: float | None  # Tokens a second: the median of the runs.
    jetjax: float | None
    ratio: float | None
    runs: dict[str, list[dict[str, float]]]  # By engine: each run's tokens and seconds.

    def row(self) -> str:
        speeds = ["-" if each is None else f"{each:,.0f}" for each in (self.lmdeploy, self.jetjax)]
        ratio = "-" if self.ratio is None else f"{self.ratio:.2f}"
        compiled = sum(run.get("compilations", 0) for run in self.runs.get("jetjax", ()))
        note = f"  jetjax compiled {compiled} programs while timed" if compiled else ""
        return f"{self.workload:<18}{speeds[0]:>15}{speeds[1]:>10}{ratio:>8}{note}"


class Mean(NamedTuple):
    workload: str
    ratio: float
    of: list[str]  # The exact workloads that both engines ran.

    def row(self) -> str:
        return f"{f'{self.workload} of {len(self.of)} exact ones':<43}{self.ratio:>8.2f}"


def worker_commands(engines: Collection[str], lmdeploy_python: str | None) -> dict[str, list[str]]:
    """The command that starts each engine's worker."""
    commands = {"jetjax": [sys.executable, "-m", f"{__package__}.jetjax_worker"]}
    if "lmdeploy" in engines:
        if not (python := shutil.which(lmdeploy_python or "")):
            raise ValueError(
                "--lmdeploy-python must name a Python interpreter that has LMDeploy, not "
                f"{lmdeploy_python!r:.80}. To time jetjax alone, pass --engines jetjax"
            )
        commands["lmdeploy"] = [python, str(Path(__file__).with_name("lmdeploy_worker.py"))]
    return {engine: commands[engine] for engine in ENGINES if engine in engines}


def compare(
    workloads: Mapping[str, Workload],
    commands: Mapping[str, Sequence[str]],
    card_bytes: float,
    backend: str,
    runs: int,
) -> Iterator[Comparison | Mean | str]:
    """Yields each workload's result and then their mean, with notes on the workers in between.

    A worker that fails leaves gaps in the table, and the others go on.
    """
    seeds, results = itertools.count(), []  # No call may find its prompts in a prefix cache.
    for groups in rounds_of(groups_of(workloads), _USABLE_SHARE * card_bytes / len(commands)):
        with contextlib.ExitStack() as stack:
            pairs = []
            for group in groups:
                start = _start_message(group, backend, seeds)
                environment = _environment(group.process_bytes / card_bytes)
                workers = [_Worker(name, commands[name], environment, start) for name in commands]
                pairs.append((group, [*map(stack.enter_context, workers)]))
            for group, workers in pairs:
                for worker in workers:
                    yield f"{worker.engine} for {', '.join(group.workloads)} {worker.wait()}"
            for group, workers in pairs:
                for name, workload in group.workloads.items():
                    alive = [worker for worker in workers if not worker.failure]
                    calls = [_call(workload, next(seeds)) for _ in range(runs)]
                    results.append(_time_in_turn(name, calls, alive))
                    yield from (f"{each.engine} {each.failure}" for each in alive if each.failure)
                    yield results[-1]
    if not any(result.runs for result in results):
        raise ValueError("no engine could run any workload")
    ratios = {r.workload: r.ratio for r in results if r.ratio and is_exact(workloads[r.workload])}
    if ratios:
        yield Mean("geometric mean", statistics.geometric_mean(ratios.values()), list(ratios))


def _time_in_turn(name: str, calls: list[Any], workers: list["_Worker"]) -> Comparison:
    answers: dict[str, list[Any]] = {worker.engine: [] for worker in workers}
    for call, worker in itertools.product(calls, workers):
        answers[worker.engine].append(worker.time(call))
    runs = {engine: own for engine, own in answers.items() if all(own)}
    speeds = {
        engine: statistics.median(run["tokens"] / run["seconds"] for run in own)
        for engine, own in runs.items()
    }
    theirs, ours = speeds.get("lmdeploy"), speeds.get("jetjax")
    return Comparison(name, theirs, ours, ours / theirs if ours and theirs else None, runs)


def _call(workload: Workload, seed: int) -> dict[str, Any]:
    rng, model = np.random.default_rng(seed), ModelConfig.from_dict(workload.model)
    length = workload.prompt_tokens[1]
    return {
        "prompts": [random_prompt(rng, model, length) for _ in range(workload.requests)],
        "settings": workload.settings | {"max_tokens": workload.new_tokens[1], "seed": seed},
    }


def _start_message(group: Group, backend: str, seeds: Iterator[int]) -> dict[str, Any]:
    def short_call(workload: Workload) -> dict[str, Any]:
        new_tokens = min(workload.new_tokens[1], _WARM_UP_TOKENS)
        return _call(dataclasses.replace(workload, new_tokens=(new_tokens,) * 2), next(seeds))

    warm_up = [*map(short_call, group.workloads.values())]
    return group.setup._asdict() | group.limits | {"backend": backend, "warm_up": warm_up}


def _environment(memory_share: float) -> dict[str, str]:
    # LMDeploy's check of its environment starts a process and compiles a kernel, to no effect here.
    lmdeploy = {"LMDEPLOY_ENABLE_CHECK_ENV": "0", "HF_HUB_OFFLINE": "1"}
    return lmdeploy | process.environment_with_share(memory_share)


class _Worker(contextlib.AbstractContextManager["_Worker"]):
    """A worker's process, which runs while this is entered. Once it fails, it gets no calls."""

    def __init__(
        self, engine: str, command: Sequence[str], environment: dict[str, str], start: Any
    ) -> None:
        self.engine = engine
        self.failure = ""
        self._command, self._environment, self._start = command, environment, start

    def __enter__(self) -> "_Worker":
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "start.json").write_text(json.dumps(self._start))
            self._log = folder / "log"
            read_end, write_end = os.pipe()
            self._answers = stack.enter_context(open(read_end))
            with open(write_end, "w"), self._log.open("w") as log:
                self._started_at = time.time()
                self._process = subprocess.Popen(
                    [*self._command, str(folder), str(write_end)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=self._environment,
                    pass_fds=[write_end],
                )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._stop()

    def wait(self) -> str:
        """Waits until the worker is warm, and says how that went."""
        if (answer := self._receive()) is None:
            return self.failure
        return f"was ready after {answer['ready_at'] - self._started_at:.0f} s"

    def time(self, call: dict[str, Any]) -> dict[str, float] | None:
        if self.failure:
            return None
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The missing answer then shows the failure.
            self._process.stdin.write(json.dumps(call).encode() + b"\n")
            self._process.stdin.flush()
        answer, settings = self._receive(), call["settings"]
        expected = len(call["prompts"]) * settings["n"] * settings["max_tokens"]
        if answer and answer["tokens"] < expected:
            self.failure = f"has failed: it generated {answer['tokens']} of {expected} tokens"
        return None if self.failure else answer

    def _receive(self) -> Any:
        if line := self._answers.readline():
            return json.loads(line)
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be writing its traceback.
            self._process.wait(_EXIT_SECONDS)
        self._stop()
        self.failure = f"has failed:\n{self._log.read_text(errors='replace')[-2000:].rstrip()}"
        return None

    def _stop(self) -> None:
        """Ends the process and waits for it, so that its memory is free for the next round."""
        self._process.kill()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass
