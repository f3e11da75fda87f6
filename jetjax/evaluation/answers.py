"""The harness's `generate_until`: from its requests to tasks, and from completions to answers."""

import collections
import dataclasses
import functools
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from jetjax import checks
from jetjax.api import fitted
from jetjax.config import EngineConfig, GenerationConfig
from jetjax.decoding.noise import seed_for_prompt
from jetjax.engine import calls
from jetjax.engine.engine import Engine
from jetjax.engine.intake import make_tasks
from jetjax.engine.sizing import Demand
from jetjax.engine.task import Task
from jetjax.engine.warnings import warn_past_trained_context
from jetjax.evaluation.work import Work
from jetjax.model.params import Params
from jetjax.outputs import Completion

SETTINGS = [field.name for field in dataclasses.fields(GenerationConfig) if field.name != "n"]
_THINK, _END_THINK = "<think>", "</think>"
_NEUTRAL = {"num_beams": 1, "n": 1, "num_return_sequences": 1}  # Tasks name these for others.


def config_for(task_settings: Mapping[str, Any], own: Mapping[str, Any]) -> GenerationConfig:
    """The user's `own` settings replace the task's, except that stop strings add up."""
    given = dict(normalize_gen_kwargs(dict(task_settings), GenerationConfig.max_tokens))
    sampled, until = given.pop("do_sample"), given.pop("until")
    given["max_tokens"] = given.pop("max_gen_toks")
    given.setdefault("temperature", float(sampled))
    given = {name: value for name, value in given.items() if (name, value) not in _NEUTRAL.items()}
    for name in given:
        checks.one_of("generation setting of a task", name, SETTINGS)
    stops = (*until, *checks.several(given.get("stop")), *checks.several(own.get("stop")))
    merged = {**given, **own, "stop": tuple(dict.fromkeys(filter(None, stops)))}
    merged.pop("chat_template_kwargs", None)  # The harness has had the template applied.
    if merged.get("grammar") is not None:  # It says where an answer ends.
        merged["stop"] = own.get("stop", ())
    return GenerationConfig(**merged)


def answer(
    params: Params,
    requests: Sequence[Any],
    configs: Sequence[GenerationConfig],
    limits: EngineConfig,
    work: Work,
) -> list[str]:
    """Runs all requests in one engine, which is then freed."""
    started = time.perf_counter()
    tasks = _tasks(params, requests, configs, limits.max_length)
    warn_past_trained_context(params, tasks)
    cut = [
        (t, c) for t, c in zip(tasks, configs, strict=True) if t.max_tokens < (c.max_tokens or 0)
    ]
    for task, config in cut[:1]:
        example = f"such as {task.max_tokens:,} tokens in place of {config.max_tokens:,}"
        work.notify(len(cut), len(tasks), f"answers had only the rest of the context, {example}")
    # Stop strings apply to the answer, and would fire within the reasoning before it.
    opened = [request.args[0].rstrip().endswith(_THINK) for request in requests]
    demand = Demand.of(params, limits, [task.cache_positions for task in tasks])
    with Engine(params, limits, demand=demand) as engine:
        remake = functools.partial(_tasks, params, requests, configs, limits.max_length)
        tasks = fitted(tasks, remake, engine.core)
        first = [
            _without_stops(t) if thinks else t for t, thinks in zip(tasks, opened, strict=True)
        ]
        completions = calls.generate(engine.core, first, None)
        if again := [_without_stops(tasks[c.prompt_index]) for c in completions if _cut_thought(c)]:
            for completion in calls.generate(engine.core, again, None):
                completions[completion.prompt_index] = completion
    answers = []
    for request, completion, task, thinks in zip(requests, completions, tasks, opened, strict=True):
        answers.append(_answer_in(completion, task, opened=thinks))
        counts = work.by_task[request.task_name]
        counts.answers += 1
        counts.tokens += len(completion.token_ids)
        counts.forward_passes += completion.forward_passes
    work.generating_seconds += time.perf_counter() - started
    unclosed = "answers are empty, since their reasoning never closed. Raise max_tokens"
    work.notify(answers.count(None), len(answers), unclosed)
    return [text or "" for text in answers]


def _tasks(
    params: Params,
    requests: Sequence[Any],
    configs: Sequence[GenerationConfig],
    max_length: int | None,
    cache_positions: int | None = None,
) -> list[Task]:
    """A task for each request.

    Each is seeded by its prompt's text and by which repeat it is, so other tasks change nothing.
    """
    tasks: list[Task] = []
    repeats: collections.Counter[tuple[str, str]] = collections.Counter()
    for index, (request, config) in enumerate(zip(requests, configs, strict=True)):
        text = request.args[0]
        repeats[request.task_name, text] += 1
        own = zlib.crc32(text.encode(errors="replace")) + (repeats[request.task_name, text] << 32)
        seeded = dataclasses.replace(config, seed=seed_for_prompt(config.seed or 0, own))
        try:
            tasks += make_tasks(
                params,
                [text],
                [seeded],
                max_length,
                index,
                warn=False,
                cache_positions=cache_positions,
            )
        except ValueError as error:
            raise ValueError(f"{request.task_name}, document {request.doc_id}: {error}") from None
    return tasks


def _without_stops(task: Task) -> Task:
    return task._replace(config=dataclasses.replace(task.config, stop=()))


def _cut_thought(completion: Completion) -> bool:
    """Whether the model began to reason unasked, and then wrote a stop string."""
    written = "".join(completion.token_texts)
    return written.lstrip().startswith(_THINK) and any(s in written for s in completion.config.stop)


def _answer_in(completion: Completion, task: Task, *, opened: bool) -> str | None:
    """What follows any reasoning, up to a stop string. None if the reasoning never closes."""
    pieces = list(completion.token_texts)  # With special tokens, which the tags may be.
    written = "".join(pieces)
    if task.grammar or not (opened or written.lstrip().startswith(_THINK)):
        return completion.text
    if _END_THINK not in written:
        return None
    if completion.token_ids[-1] in task.stop_ids:
        written = "".join(pieces[:-1])
    text = written.partition(_END_THINK)[2].lstrip()
    return text[: min((text.find(s) for s in task.config.stop if s in text), default=len(text))]
