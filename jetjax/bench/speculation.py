"""What speculation gains: `python -m jetjax.bench.speculation demo|chat|lookahead|pass-cost`."""

import argparse
import dataclasses
import itertools
import json
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jetjax
from jetjax import Completion, Engine, EngineConfig, GenerationConfig
from jetjax.bench.workloads import SDAR_4B, Workload
from jetjax.runtime.background import wait_until_quiet
from jetjax.speculation import Lookahead

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NOTICE = (
    "The Harbour Street library closes on 3 March while its roof is repaired, and reopens on 28 "
    "April. Until then, books can be returned to the box at the town hall. No fines are charged "
    "for books that fall due while the library is closed. The children's reading hour moves to "
    "the primary school, on Saturdays at ten."
)
_CODE = """```python
def average_score(records):
    total = 0
    count = 0
    for record in records:
        if record.score is not None:
            total += record.score
            count += 1
    if count == 0:
        return None
    return total / count
```"""
PROMPTS = {
    "edit": [
        f"Rename the function to mean_score. Reply with the code only.\n\n{_CODE}",
        f"Repeat this text word for word.\n\n{_NOTICE}",
    ],
    "chat": [
        "Why is the sky blue?",
        "Write a short poem about a lighthouse.",
        "Give me five tips for sleeping better.",
        "What is the difference between a list and a tuple in Python?",
        "Write an email that asks a landlord to fix a leaking tap.",
        "A train covers 180 km in 2.5 hours. What is its average speed? Show the steps.",
        "Write a Python function that checks whether a number is prime.",
        f"Summarise this notice.\n\n{_NOTICE}",
        f"{_NOTICE}\n\nWhere can I return a book in April?",
        f"Explain what this function does.\n\n{_CODE}",
    ],
}


def demo_rows(count: int) -> Iterator[str]:
    """Accuracy and passes on the demo model's quiz. Few run at once, so that nothing backs off."""
    quiz = jetjax.demo.quiz(count)
    runs = {
        "low_confidence_dynamic": (None, "lookahead", "self_verify"),
        "low_confidence_static": (None, "lookahead"),
    }
    yield "sampler                 block  temperature  speculation   right  passes  same output"
    with Engine(jetjax.load("demo"), EngineConfig(max_sequences=2, num_pages=16)) as engine:
        for sampler, length, temperature in itertools.product(runs, (4, 16), (0, 1)):
            cfg = GenerationConfig(
                max_tokens=64, temperature=temperature, block_length=length, sampler=sampler, seed=0
            )
            for method in runs[sampler]:
                own = engine.generate(quiz.prompts, dataclasses.replace(cfg, speculation=method))
                if method is None:
                    plain = own
                yield (
                    f"{sampler:<24}{length:>5}{temperature:>13}  {method or '-':<12}"
                    f"{statistics.fmean(map(quiz.score, own)):>7.1%}{_passes(own) / count:>8.2f}"
                    f"{_count_same(own, plain):>13}"
                )


def chat_rows(model: str, runs: int) -> Iterator[str]:
    """Passes and wall time of a causal model with and without `NGram`, one prompt at a time."""
    yield "prompts  temperature   passes  with NGram  seconds  with NGram  speed-up  same output"
    limits = EngineConfig(max_sequences=1, num_pages=16, prefix_cache=False)
    with Engine(jetjax.load(model), limits) as engine:
        for name, temperature in itertools.product(PROMPTS, (0, 0.7)):
            prompts = [[{"role": "user", "content": text}] for text in PROMPTS[name]]
            cfg = GenerationConfig(max_tokens=128, temperature=temperature, seed=0)
            configs = (cfg, dataclasses.replace(cfg, speculation="ngram"))
            plain, drafted = (engine.generate(prompts, each) for each in configs)
            times = [[_seconds(engine, prompts, each) for each in configs] for _ in range(runs)]
            before, after = map(statistics.median, zip(*times, strict=True))
            speed_up = _tokens(drafted) / after / (_tokens(plain) / before)
            yield (
                f"{name:<9}{temperature:>11}{_passes(plain):>9}{_passes(drafted):>12}{before:>9.2f}"
                f"{after:>12.2f}{speed_up:>9.2f}x{_count_same(drafted, plain):>7} of {len(plain)}"
            )


def lookahead_rows(
    params: jetjax.Params, prompts: list[Any], base: GenerationConfig, given: argparse.Namespace
) -> Iterator[str]:
    """Tokens a pass and the time of a pass, with the default sampler, without and with `Lookahead`.

    `guessing` is the share of passes that had branches. `same bits` compares log-probabilities too.
    """
    yield (
        "block  temperature  branches  tokens/pass  with them   gain  ms/pass  with them   cost"
        "  guessing  speed-up  same output  same bits"
    )
    method = Lookahead(branches=given.branches)
    limits = EngineConfig(
        max_sequences=given.at_once, speculation_tokens=given.speculation_tokens, prefix_cache=False
    )
    for length, temperature in itertools.product(given.block_lengths, given.temperatures):
        cfg = dataclasses.replace(base, block_length=length, temperature=temperature)
        configs = [cfg, dataclasses.replace(cfg, speculation=method)]
        with Engine.for_prompts(params, prompts, configs[1], engine_config=limits) as engine:
            if given.runs:
                engine.warm_up(configs)
            plain, ahead = (engine.generate(prompts, each, progress=False) for each in configs)
            guessing = engine.stats.acceptance["Lookahead"].passes / _passes(ahead)
            wait_until_quiet()
            times = [
                [_pass_seconds(engine, prompts, c) for c in configs] for _ in range(given.runs)
            ]
        before, after = map(statistics.median, zip(*times or [[math.nan] * 2], strict=True))
        rates = [_tokens(each) / _passes(each) for each in (plain, ahead)]
        gain, cost = rates[1] / rates[0], after / before
        same_bits = sum(a.logprobs == b.logprobs for a, b in zip(plain, ahead, strict=True))
        yield (
            f"{length:>5}{temperature:>13g}{method.branches_for(length):>10}{rates[0]:>13.2f}"
            f"{rates[1]:>11.2f}{gain:>7.2f}{before * 1e3:>9.2f}{after * 1e3:>11.2f}{cost:>7.2f}"
            f"{guessing:>10.0%}{gain / cost:>10.2f}"
            f"{f'{_count_same(ahead, plain)} of {len(plain)}':>13}{same_bits:>11}"
        )


def _pass_seconds(engine: Engine, prompts: list[Any], cfg: GenerationConfig) -> float:
    """The time that a request waits for each of its passes, prefill included."""
    done: Any = engine.generate(prompts, cfg, progress=False)
    return sum(each.metrics.seconds - each.metrics.queue_seconds for each in done) / _passes(done)


def _read_prompts(path: Path | None) -> list[Any]:
    """Chats from lines of `{"prompt": ...}`, or else the built-in ones."""
    given = PROMPTS["chat"]
    if path is not None:
        given = [json.loads(line)["prompt"] for line in path.read_text().splitlines() if line]
    return [[{"role": "user", "content": p}] if isinstance(p, str) else p for p in given]


def _seconds(engine: Engine, prompts: list[list[dict[str, str]]], cfg: GenerationConfig) -> float:
    start = time.perf_counter()
    engine.generate(prompts, cfg, progress=False)
    return time.perf_counter() - start


def _passes(completions: list[Completion]) -> int:
    return sum(completion.forward_passes for completion in completions)


def _tokens(completions: list[Completion]) -> int:
    return sum(len(completion.token_ids) for completion in completions)


def _count_same(completions: list[Completion], others: list[Completion]) -> int:
    pairs = zip(completions, others, strict=True)
    return sum((one.token_ids, one.steps) == (other.token_ids, other.steps) for one, other in pairs)


def _rows(given: argparse.Namespace) -> Iterator[str]:
    if given.what == "demo":
        return demo_rows(given.count)
    if given.what == "chat":
        return chat_rows(given.model or _CHAT_MODEL, given.runs)
    if given.what == "lookahead":
        params = jetjax.load(given.model or "demo")
        is_quiz = given.model in (None, "demo") and given.prompts is None
        prompts = jetjax.demo.quiz(given.count).prompts if is_quiz else _read_prompts(given.prompts)
        base = GenerationConfig(max_tokens=given.max_tokens, seed=0)
        return lookahead_rows(params, list(prompts[: given.count]), base, given)
    params = jetjax.init(given.model or SDAR_4B)
    workload = Workload(given.at_once, (given.prompt_tokens,) * 2, (given.max_tokens,) * 2)
    token_ids, configs = workload.sample(0, params.config)
    return lookahead_rows(params, token_ids, configs[0], given)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "what",
        choices=("demo", "chat", "lookahead", "pass-cost"),
        help="pass-cost is lookahead with random weights, by default at SDAR-4B's shape",
    )
    add("--count", type=int, default=500, help="the most prompts, or problems of the demo's quiz")
    add("--model", help=f"default: {_CHAT_MODEL} for chat, and the demo model for lookahead")
    add("--runs", type=int, default=3, help="timed runs; the median is reported")
    add = parser.add_argument_group("for lookahead and pass-cost").add_argument
    add("--prompts", type=Path, metavar="FILE", help='lines of {"prompt": a text or a chat}')
    add("--prompt-tokens", type=int, default=256, help="for pass-cost")
    add("--max-tokens", type=int, default=256)
    add("--block-lengths", type=int, nargs="+", default=[4, 32])
    add("--temperatures", type=float, nargs="+", default=[0, 1])
    add("--branches", type=int, help="default: as Lookahead chooses")
    add("--at-once", type=int, default=1, help="sequences in a batch")
    add("--speculation-tokens", type=int, help="the engine's setting")
    given = parser.parse_args(argv)
    if given.count < 1 or given.runs < (given.what == "chat"):
        parser.error("--count and --runs must be at least 1. Only Lookahead can be left untimed")
    for row in _rows(given):
        print(row, flush=True)


if __name__ == "__main__":
    main()
