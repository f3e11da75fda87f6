"""The flags that several commands share, and what they stand for."""

import argparse
import dataclasses
import json
import os
import pkgutil
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

import jetjax
from jetjax import checks
from jetjax.model.params import DTYPES
from jetjax.runtime import process
from jetjax.sampling import samplers, speculation
from jetjax.sampling.block import Sampler

_TOY_NOTICE = (
    "jetjax: using the demo model, a toy that only sorts, adds, shuffles letters and turns an "
    "order into JSON. --model chooses another."
)
_MESH_AXES = ("data", "tensor", "expert")
_TO_THE_END = "none"
_DTYPE_ALIASES = {"auto": None, "half": "float16", "float": "float32"}  # As in vLLM.


def _max_tokens(text: str) -> int | str:
    return _TO_THE_END if text.lower() == _TO_THE_END else int(text)


_max_tokens.__name__ = "int"  # What argparse calls it in an error.
# The grammar has a flag for each kind, and only `jetjax generate` has flags for the others.
_NO_SHARED_FLAG = ("grammar", "n", "top_logprobs", "trace")
_SETTINGS = [
    setting
    for setting in dataclasses.fields(jetjax.GenerationConfig)
    if setting.name not in _NO_SHARED_FLAG
]
_ENGINE_SETTINGS = {
    setting.name: setting.metadata["help"] for setting in dataclasses.fields(jetjax.EngineConfig)
}
_BUILT_INS: dict[str, Mapping[str, Any]] = {
    "sampler": samplers.BY_NAME,
    "speculation": speculation.BY_NAME,
}
_JSON_EXAMPLES = {
    "stop_token_ids": "[7, 42]",
    "logit_bias": '{"42": -5}',
    "allowed_token_ids": "[7, 42]",
    "chat_template_kwargs": '{"enable_thinking": false}',
}


class Once(argparse.Action):
    """Stores a flag that users may expect to add up. argparse would keep only its last value."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        if (first := getattr(namespace, self.dest)) not in (None, values):
            problem = f"only one can be used, and got {first!r:.60} and {values!r:.60}"
            raise argparse.ArgumentError(self, problem)
        setattr(namespace, self.dest, values)


def add_mesh(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("mesh")
    for axis in _MESH_AXES:
        group.add_argument(f"--mesh-{axis}", type=int, metavar="N", help=f"{axis}-parallel devices")


def mesh(arguments: argparse.Namespace) -> Mesh | None:
    sizes = {axis: getattr(arguments, f"mesh_{axis}") for axis in _MESH_AXES}
    given = {axis: size for axis, size in sizes.items() if size is not None}
    return jetjax.make_mesh(**given) if given else None


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a hub id or a folder (default: demo, a built-in toy)")
    group.add_argument(
        "--adapter", action=Once, help="a PEFT adapter to merge in: a hub id or a folder"
    )
    group.add_argument(
        "--dtype",
        choices=(*DTYPES, *_DTYPE_ALIASES),
        metavar="DTYPE",
        help=f"{', '.join(DTYPES)} or auto (default: bfloat16 on a GPU, and float32 on a CPU)",
    )
    group.add_argument("--quantize", choices=("fp8", "int4"), help="quantize the layers' weights")
    explanations = [
        textwrap.fill(f"{name:<22}{text}", 78, subsequent_indent=" " * 22)
        for name, text in _ENGINE_SETTINGS.items()
    ]
    group = parser.add_argument_group("engine settings", "\n".join(explanations))
    group.add_argument(
        "--engine",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="gives one of these settings; may be repeated",
    )
    add_mesh(parser)


def load(arguments: argparse.Namespace, **more: Any) -> jetjax.Params:
    process.turn_on_compilation_cache()  # Also on a CPU, since each command is a new process.
    if arguments.model is None:
        print(_TOY_NOTICE, file=sys.stderr)
    model = "demo" if arguments.model is None else arguments.model
    given = {name: getattr(arguments, name) for name in ("quantize", "adapter")}
    dtype = _DTYPE_ALIASES.get(arguments.dtype, arguments.dtype)
    return jetjax.load(model, dtype=dtype, mesh=mesh(arguments), **given, **more)


def engine_config(arguments: argparse.Namespace, **defaults: Any) -> jetjax.EngineConfig:
    for pair in arguments.engine:
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"--engine takes NAME=VALUE, such as max_sequences=64, not {pair!r}")
        name = checks.one_of("--engine setting", name.replace("-", "_"), _ENGINE_SETTINGS)
        try:
            defaults[name] = json.loads(value.lower())
        except ValueError:
            defaults[name] = value
    return jetjax.EngineConfig(**defaults)


def add_sampling(
    parser: argparse.ArgumentParser, *, for_tasks: bool = False, for_chat: bool = False
) -> None:
    """Adds the sampling and grammar flags.

    A flag that is not given is None. `for_tasks` and `for_chat` change what the help says of that.
    """
    group = parser.add_argument_group("sampling")
    for setting in _SETTINGS:
        default = _default_help(setting, for_tasks=for_tasks, for_chat=for_chat)
        keywords = _argument_keywords(setting)
        keywords["help"] += f" (default: {default})"
        group.add_argument(_flag(setting.name), **keywords)

    group = parser.add_argument_group("grammar")
    kinds = group.add_mutually_exclusive_group()
    kinds.add_argument("--json-schema", metavar="SCHEMA", help="a file, or the schema itself")
    kinds.add_argument("--regex", help="a pattern for the whole output")
    kinds.add_argument("--choice", action="append", help="an allowed output; may be repeated")
    kinds.add_argument("--lark", metavar="GRAMMAR", help="a file, or the grammar itself")


def generation_config(arguments: argparse.Namespace, **more: Any) -> jetjax.GenerationConfig:
    return jetjax.GenerationConfig.from_dict(sampling_settings(arguments) | more)


def sampling_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, for `GenerationConfig.from_dict`."""
    flags = {setting.name: getattr(arguments, setting.name) for setting in _SETTINGS}
    flags["grammar"] = _grammar(arguments)
    settings = {name: value for name, value in flags.items() if value is not None}
    if settings.get("max_tokens") == _TO_THE_END:
        settings["max_tokens"] = None
    if arguments.speculation == speculation.NO_METHOD:
        settings["speculation"] = None
    if names_a_module(arguments.sampler):
        settings["sampler"] = import_sampler("--sampler", arguments.sampler)
    for name, example in _JSON_EXAMPLES.items():
        if name in settings:
            try:
                settings[name] = json.loads(settings[name])
            except ValueError:
                message = f"{_flag(name)} takes JSON, as {example}, not {settings[name]!r:.80}"
                raise ValueError(message) from None
    return settings


def names_a_module(sampler: Any) -> bool:
    """Whether the value of `--sampler` is `module:name`, and not a built-in name or JSON."""
    return isinstance(sampler, str) and ":" in sampler


def import_sampler(flag: str, reference: str) -> Sampler:
    """Imports `module:name`, from the installed packages or else from the current folder."""
    if not re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", reference):
        raise ValueError(
            f"{flag} takes module:name, such as mine:sampler for the file mine.py in the current "
            f"folder, not {reference!r:.80}"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        sampler = pkgutil.resolve_name(reference)
    except Exception as error:  # Importing runs the user's code, which may raise anything.
        problem = f"{type(error).__name__}: {error}"
        raise ValueError(f"{flag}: {reference} cannot be imported: {problem}") from error
    if not callable(sampler):
        raise ValueError(f"{flag}: {reference} must be a function of a block, not {sampler!r:.80}")
    samplers.check_sampler(f"{flag} {reference}", sampler)
    return sampler


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _argument_keywords(setting: dataclasses.Field[Any]) -> dict[str, Any]:
    """The keywords of `add_argument` for a setting's flag."""
    name = setting.name
    metadata = setting.metadata
    help = metadata["help"]
    if metadata.get("type") is bool:
        return {"action": argparse.BooleanOptionalAction, "help": help}
    if name == "max_tokens":
        return {"type": _max_tokens, "help": help}
    if name == "stop":
        return {"action": "append", "help": f"{help}; may be repeated"}
    if name in _JSON_EXAMPLES:
        return {"action": Once, "metavar": "JSON", "help": f"{help}, as {_JSON_EXAMPLES[name]}"}
    if name in _BUILT_INS:
        names = ", ".join(_BUILT_INS[name])
        help += f': one of {names}, or JSON with that "name" and its numbers'
        if name == "sampler":
            help += ", or module:name for your own"
        else:
            help += f", or {speculation.NO_METHOD}"
        return {"type": _name_or_json, "help": help}
    return {"type": metadata.get("type"), "choices": metadata.get("choices"), "help": help}


def _default_help(setting: dataclasses.Field[Any], *, for_tasks: bool, for_chat: bool) -> str:
    if setting.name == "seed":
        return "0" if for_tasks else "a fresh one"
    if setting.name == "speculation" and for_chat:
        return "lookahead where it applies, except on a CPU"
    if setting.name in ("stop", "speculation", *_JSON_EXAMPLES):
        return "none"
    if setting.name == "max_tokens" and for_chat:
        return "the end of the context, where the cache mode allows"
    default = "the model's" if setting.default is None else str(setting.default)
    return f"the task's, or else {default}" if for_tasks else default


def _name_or_json(text: str) -> Any:
    if not text.lstrip().startswith("{"):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"invalid JSON: {error}") from None


def _grammar(arguments: argparse.Namespace) -> jetjax.Grammar | None:
    if (schema := arguments.json_schema) is not None:
        return jetjax.Grammar.json_schema(file_or_text("--json-schema", schema, mark="{"))
    if arguments.lark is not None:
        return jetjax.Grammar.lark(file_or_text("--lark", arguments.lark, mark=":"))
    if arguments.regex is not None:
        return jetjax.Grammar.regex(arguments.regex)
    return None if arguments.choice is None else jetjax.Grammar.choice(arguments.choice)


def file_or_text(flag: str, value: str, mark: str) -> str:
    """Reads a flag that is a file's path or the text itself. Such text always contains `mark`."""
    path = os.path.expanduser(value)
    if not os.path.exists(path):
        if mark in value or not value:
            return value
        raise FileNotFoundError(f"{flag}: there is no file {value}")
    data = Path(path).read_bytes()
    try:
        return data.decode(json.detect_encoding(data))  # With any byte-order mark, or as UTF-16.
    except UnicodeDecodeError as error:
        raise ValueError(f"{flag}: {value} is neither UTF-8 nor UTF-16: {error}") from None
