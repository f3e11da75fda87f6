"""A conversation. /reset starts anew, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."""

import argparse
import bisect
import contextlib
import importlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import jetjax
from jetjax.cli import options
from jetjax.cli.terminal import print_update

type Messages = list[dict[str, str]]

_HELP = "/reset starts anew, /exit leaves, and a line that ends in \\ goes on in the next"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    options.add_model(parser)
    options.add_sampling(parser)


def run(arguments: argparse.Namespace) -> None:
    config = options.generation_config(arguments)
    limits = options.engine_config(arguments, max_sequences=1)
    params = options.load(arguments)
    if params.tokenizer is None or not params.tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template: use jetjax generate")
    config.for_model(params.config)  # A setting that does not suit would fail every turn.
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    turns: Messages = []
    remembers = arguments.model not in (None, "demo")  # The toy knows only single questions.
    with jetjax.Engine(params, limits) as engine:  # Its prefix cache spares the earlier turns.
        for text in _user_messages():
            if (command := text.strip()) in ("/exit", "/quit"):
                return
            if command == "/reset":
                turns = []
            elif re.fullmatch(r"/\w+", command):
                _tell(_HELP)
            else:
                asked = [*turns, {"role": "user", "content": text}]
                half = engine.max_length // 2
                room = engine.max_length - min(config.max_tokens or half, half)
                asked = _latest_turns(
                    params, system, asked, room, **config.chat_template_kwargs or {}
                )
                answer = _answer(engine, system + asked, config)
                if answer is not None and remembers:
                    turns = [*asked, {"role": "assistant", "content": answer}]


def _user_messages() -> Iterator[str]:
    if watched := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing and a history.
        _tell(_HELP)
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            try:
                line = input(("... " if lines else "> ") if watched else "").removesuffix("\r")
            except KeyboardInterrupt:
                if not watched:
                    raise
                print()
                _tell("/exit or Ctrl-D leaves")
                lines = []
                continue
            lines.append(line.removeprefix("\ufeff").removesuffix("\\"))
            if not line.endswith("\\"):
                text, lines = "\n".join(lines), []
                if text.strip():
                    yield text
    if watched:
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
        _tell(f"the context is full, so the first {dropped} messages are left out")
    return turns[dropped:]


def _answer(
    engine: jetjax.Engine, messages: Messages, config: jetjax.GenerationConfig
) -> str | None:
    """Streams and returns the model's answer.

    None if there is no answer to remember. In a terminal the conversation then goes on.
    """
    pieces: list[str] = []
    try:
        for update in engine.stream([messages], config):
            pieces.append(update.text)
            print_update(update)
            if update.completion and update.completion.finish_reason == "length":
                _tell(f"the answer was cut at {len(update.completion.token_ids)} tokens")
    except (KeyboardInterrupt, ValueError) as error:
        problem = str(error).replace("prompt 0", "the conversation")
        if not sys.stdin.isatty():
            raise (ValueError(problem) if problem else error) from None
        print()
        _tell(problem or "stopped")
        return "".join(pieces) or None
    return "".join(pieces)


def _tell(notice: str) -> None:
    print(f"jetjax: {notice}", file=sys.stderr, flush=True)
