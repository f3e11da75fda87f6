"""`jetjax generate` with files: its flags, and what it tells the user."""

import argparse
import csv
import hashlib
import json
import os
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import jetjax
from jetjax.cli import options
from jetjax.jobs.job import Job
from jetjax.jobs.layouts import Layout
from jetjax.jobs.output import Output
from jetjax.jobs.prompts import PromptFile, Shard, require_replayable
from jetjax.jobs.readers import FORMATS, NOT_JSON_SUFFIXES, read_items


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("batch jobs")
    group.add_argument(
        "--input",
        metavar="FILE",
        help="JSON Lines, JSON, CSV, TSV, Parquet or a prompt a line, also gzipped; - is stdin",
    )
    group.add_argument("--input-format", choices=FORMATS, help="default: by its name and start")
    group.add_argument(
        "--output", metavar="FILE", help="JSON Lines. The same command continues a stopped job"
    )
    group.add_argument("--prompt-field", metavar="KEY", help="the field that holds the prompt")
    group.add_argument(
        "--prompt-template", metavar="TEXT", help='a prompt made of fields, as "Q: {question}"'
    )
    group.add_argument("--shard", metavar="I/N", help="run only part I of N, counted from 0")
    group.add_argument(
        "--for-replay", action="store_true", help="add what ReplayBatch.from_records needs"
    )


def is_requested(arguments: argparse.Namespace) -> bool:
    """Whether the flags ask for a batch job."""
    if arguments.input is not None:
        return True
    for name in ("input_format", "prompt_field", "prompt_template", "shard"):
        if getattr(arguments, name) is not None and arguments.output is None:
            raise ValueError(f"--{name.replace('_', '-')} needs --input FILE")
    return arguments.output is not None or arguments.for_replay


def run(
    arguments: argparse.Namespace, config: jetjax.GenerationConfig, limits: jetjax.EngineConfig
) -> None:
    path = None if arguments.output in (None, "-") else Path(arguments.output).expanduser()
    if path is not None and (path.is_dir() or arguments.output.endswith(("/", os.sep))):
        raise ValueError(f"--output: {path} is a folder, not a file")
    if path is not None and path.suffix.lower() in NOT_JSON_SUFFIXES:
        raise ValueError(f"--output is plain JSON Lines, so it cannot be a {path.suffix} file")
    if arguments.for_replay:
        require_replayable(config)
    with (
        closing(_read_prompts(arguments, config)) as prompts,
        closing(Output(path, prompts.samples)) as output,
    ):
        imported = options.names_a_module(arguments.sampler)
        job = Job(prompts, output, config, _settings(arguments, config), limits, imported)
        try:
            added = job.run(lambda: options.load(arguments))
        except KeyboardInterrupt:
            if path is not None:
                notice = f"jetjax: stopped. The same command continues {path}"
                print(f"\n{notice}" if sys.stderr.isatty() else notice, end="", file=sys.stderr)
            raise
    if path is not None:
        summary = f"{path} is complete, with {output.count:,} completions ({added:,} new)"
        print(f"jetjax: {summary}", file=sys.stderr)


def _read_prompts(arguments: argparse.Namespace, config: jetjax.GenerationConfig) -> PromptFile:
    layout = Layout(arguments.prompt_field, arguments.prompt_template, raw=arguments.raw)
    shard = _shard(arguments)
    if (name := arguments.input) is None:
        given = ((f"line {number}", text) for number, text in enumerate(arguments.prompts, 1))
        return PromptFile("the prompts,", given, config, layout, shard)
    if name != "-" and ((path := Path(name).expanduser()).is_dir() or not path.exists()):
        raise FileNotFoundError(f"--input: there is no file {name}")
    with open(0, "rb", closefd=False) if name == "-" else path.open("rb") as file:
        name = "standard input" if name == "-" else name
        csv.field_size_limit(2**30)  # The default is 128 KiB, and a prompt may be longer.
        items = read_items(file, name, arguments.input_format, layout.names)
        return PromptFile(name, items, config, layout, shard, for_replay=arguments.for_replay)


def _shard(arguments: argparse.Namespace) -> Shard | None:
    if arguments.shard is None:
        return None
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", arguments.shard)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError(f"--shard takes I/N, with I from 0 to N - 1, not {arguments.shard!r}")
    return Shard(int(match[1]), int(match[2]))


def _settings(arguments: argparse.Namespace, config: jetjax.GenerationConfig) -> dict[str, Any]:
    """The settings that can change a result and are not at their default, in JSON's types.

    The mesh and the engine's other sizes are left out, so that a job can move to another machine.
    So is the shard, so that the parts' outputs can be joined.
    """
    defaults = vars(jetjax.GenerationConfig())
    settings = {name: value for name, value in vars(config).items() if value != defaults[name]}
    settings.pop("seed", None)
    for name in settings.keys() & {"sampler", "speculation"}:  # As they were typed.
        settings[name] = getattr(arguments, name)
    if isinstance(grammar := config.grammar, jetjax.Grammar):
        digest = hashlib.sha256(grammar.text.encode()).hexdigest()[:16]
        settings["grammar"] = f"{grammar.kind} {digest}"
    flags = ("raw", "quantize", "prompt_field", "prompt_template", "for_replay")
    others = {name: getattr(arguments, name) for name in flags}
    limits = options.engine_config(arguments)
    others |= {"max_length": limits.max_length, "cache_dtype": limits.cache_dtype}
    return json.loads(json.dumps(settings | {name: v for name, v in others.items() if v}))
