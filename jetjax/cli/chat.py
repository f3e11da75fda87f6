"""A conversation. /reset starts anew, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""

import argparse
import bisect
import contextlib
import dataclasses
import importlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import jetjax
from jetjax.cli import options
from jetjax.errors import describe
from jetjax.text.reply import Parts
from jetjax.text.reply_context import default_reply_length
from jetjax.workbench.watch import printable

type Messages = list[dict[str, Any]]

_HELP = "/reset starts anew, /exit leaves, and a line that ends in \\ goes on in the next"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    options.add_model(parser)
    options.add_sampling(parser, for_chat=True)


def run(arguments: argparse.Namespace) -> None:
    unlimited = {"max_tokens": None} if arguments.max_tokens is None else {}
    config = options.generation_config(arguments, **unlimited)
    limits = options.engine_config(arguments, max_sequences=1)
    params = options.load(arguments)
    if params.tokenizer is None or not params.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template: use jetjax generate")
    if unlimited:
        config = dataclasses.replace(
            config, max_tokens=default_reply_length(params.config, config.cache)
        )
    config.for_model(params.config)  # A setting that the model refuses would fail every turn.
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    variables = {**params.config.family.chat_variables, **(config.chat_template_kwargs or {})}
    turns: Messages = []
    remembers = arguments.model not in (None, "demo")  # The demo model knows only single questions.
    with jetjax.Engine(params, limits) as engine:  # Earlier turns come from its prefix cache.
        for text in _user_messages():
            if (command := text.strip()) in ("/exit", "/quit"):
                return
            if command == "/reset":
                turns = []
            elif re.fullmatch(r"/\w+", command):
                _notify(_HELP)
            else:
                asked = [*turns, {"role": "user", "content": text}]
                half = engine.max_length // 2
                room = engine.max_length - min(config.max_tokens or half, half)
                asked = _latest_turns(params, system, asked, room, **variables)
                answer = _answer(engine, system + asked, config, arguments.speculation is None)
                if answer is not None and remembers:
                    turns = [*asked, answer]


def _user_messages() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing and a history.
        _notify(_HELP)
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input(("... " if lines else "> ") if interactive else "").removesuffix("\r")
            except KeyboardInterrupt:
                if not interactive:
                    raise
                print()
                _notify("/exit or Ctrl-D leaves")
                lines = []
                continue
            lines.append(line.removeprefix("\ufeff").removesuffix("\\"))
            if not line.endswith("\\"):
                text, lines = "\n".join(lines), []
                if text.strip():
                    yield text
    if interactive:
        print()
    elif "".join(lines).strip():
        yield "\n".join(lines)


def _latest_turns(
    params: jetjax.Params, system: Messages, turns: Messages, room: int, /, **variables: Any
) -> Messages:
    """The latest turns that leave room for an answer, and at least the last question."""
    tokenizer, dropped = params.tokenizer, 0
    assert tokenizer is not None

    def fits(first: int) -> bool:
        return len(tokenizer.chat_ids(system + turns[first:], **variables)) <= room

    with contextlib.suppress(Exception):  # The engine reports a chat that cannot be tokenised.
        if not fits(0):
            dropped = 2 * bisect.bisect_left(range(0, len(turns) - 1, 2), True, key=fits)
    if dropped:
        _notify(f"the context is full, so the first {dropped} messages are left out")
    return turns[dropped:]


def _answer(
    engine: jetjax.Engine, messages: Messages, config: jetjax.GenerationConfig, looks_ahead: bool
) -> dict[str, Any] | None:
    """Streams the model's reply, and returns it as a message.

    It returns None if there is no reply to remember. In a terminal the conversation then goes on.
    With `looks_ahead`, the reply uses `Lookahead` where that applies.
    """
    shown = Parts("", "", [])
    try:
        [request] = engine.process_requests([messages], config, warn=False)
        if looks_ahead:
            method = engine.with_lookahead(request).config.speculation
            config = dataclasses.replace(config, speculation=method)
        parser = request.reply_parser(0)
        for update in engine.stream([messages], config):
            done = update.completion
            shown = _show(shown, parser.feed(update.text, done.finish_reason if done else None))
            if done:
                _end_reasoning(shown)
                print(flush=True)
                if done.finish_reason == "length":
                    _notify(f"the answer was cut at {len(done.token_ids)} tokens")
                return done.message
    except (KeyboardInterrupt, ValueError) as error:
        problem = describe(error, "the conversation")
        if not sys.stdin.isatty():
            raise (ValueError(problem) if problem else error) from None
        print()
        _notify(problem or "stopped")
    return shown.as_message() if any(shown) else None


def _show(shown: Parts, new: Parts) -> Parts:
    """Prints the reasoning to stderr and the rest to stdout. Returns all that has been shown."""
    print(printable(new.reasoning, sys.stderr), end="", file=sys.stderr, flush=True)
    shown = shown._replace(reasoning=shown.reasoning + new.reasoning)
    if new.content or new.calls:
        _end_reasoning(shown)
    calls = "".join(f"\n{json.dumps(call['function'])}" for call in new.calls)
    print(printable(new.content + calls, sys.stdout), end="", flush=True)
    return shown._replace(content=shown.content + new.content, calls=shown.calls + new.calls)


def _end_reasoning(shown: Parts) -> None:
    if shown.reasoning and not shown.content and not shown.calls:
        print("\n", file=sys.stderr, flush=True)


def _notify(notice: str) -> None:
    print(f"jetjax: {notice}", file=sys.stderr, flush=True)
