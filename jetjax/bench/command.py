"""`jetjax bench`: its options, and the order in which it runs things."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

import jetjax
from jetjax import checks
from jetjax.bench import (
    decoder,
    first_hour,
    grammar,
    rejection,
    scoring,
    self_draft,
    serve,
    server_start,
    start,
    training,
)
from jetjax.bench.comparison import run as comparison
from jetjax.bench.comparison.workloads import WORKLOADS as COMPARED
from jetjax.bench.measure import HEADER, cached_tokens, measure
from jetjax.bench.roofline import ceilings_of
from jetjax.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
from jetjax.model.checkpoint.files import read_json
from jetjax.model.weights import count_weights
from jetjax.runtime import devices, process
from pallas_kernels.backends import BACKENDS

_EXTRAS = (
    "start",
    "first-hour",
    "rejection",
    "grammar",
    "score",
    "serve",
    "replay",
    "loss",
    "decoder",
    "self-draft",
    "serve-start",
    "lmdeploy",
)
_FLOAT8 = ("quantize", "cache_dtype")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"{', '.join(WORKLOADS)}, start for a new process's first call, first-hour for "
        "calls of many kinds with no warm-up, rejection for that "
        "kernel, grammar for what one costs, score, serve, replay and loss for their gradients, "
        "decoder for a loop on forward's KV cache, self-draft for a round of Nemotron's "
        "speculation, "
        "serve-start for a new server's first answer, or lmdeploy for a comparison with it "
        "(default: those of SDAR-4B)",
    )
    parser.add_argument("--model", help="a config.json or its folder (default: the workload's)")
    parser.add_argument(
        "--tokenizer",
        help="for grammar and serve-start: a hub id or folder (default: the model's, or else "
        f"{grammar.SDAR_TOKENIZER} for grammar)",
    )
    parser.add_argument("--backend", default="auto", choices=("auto", *BACKENDS))
    parser.add_argument("--quantize", choices=("fp8", "int4"), help="for the workloads' weights")
    parser.add_argument("--cache-dtype", choices=("fp8",), help="for the workloads' cache")
    parser.add_argument(
        "--runs",
        type=int,
        help="timed runs, of which the median counts (default: 3, or 1 with lmdeploy)",
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide counts and lengths by this")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to stderr")
    add = parser.add_argument_group("the comparison with LMDeploy").add_argument
    add("--lmdeploy-python", metavar="PYTHON", help="a Python interpreter that has LMDeploy 0.18")
    add(
        "--only",
        nargs="+",
        choices=COMPARED,
        metavar="NAME",
        help=f"some of its workloads: {', '.join(COMPARED)} (default: all)",
    )
    add("--engines", nargs="+", choices=comparison.ENGINES, help="default: both")


def run(arguments: argparse.Namespace, mesh: Mesh | None) -> None:
    if arguments.runs is None:
        arguments.runs = 1 if "lmdeploy" in arguments.workloads else 3
    checks.whole_number("--runs", arguments.runs, 1)
    checks.whole_number("--shrink", arguments.shrink, 1)
    known = (*WORKLOADS, *_EXTRAS)
    wanted = [checks.one_of("workload", name, known) for name in arguments.workloads]
    wanted = list(dict.fromkeys(wanted or DEFAULT_WORKLOADS))
    if (arguments.quantize or arguments.cache_dtype) and (others := set(wanted) & set(_EXTRAS)):
        raise ValueError(f"--quantize and --cache-dtype do not apply to {min(others)}")
    if "lmdeploy" not in wanted and (
        arguments.lmdeploy_python or arguments.only or arguments.engines
    ):
        raise ValueError("--lmdeploy-python, --only and --engines apply to lmdeploy alone")
    if mesh is not None and (alone := {"lmdeploy", "serve-start"} & set(wanted)):
        raise ValueError(f"{min(alone)} runs on one device, and takes no mesh")
    on_cpu = devices.default_device().platform == "cpu"
    if on_cpu and arguments.model is None and wanted != ["rejection"]:
        raise ValueError("no GPU was found. On a CPU, pass a small --model and --shrink 16")
    results = []
    for item in itertools.chain(
        # The first three start other processes, and so run while the card is still empty.
        _starts(arguments) if "start" in wanted else (),
        _server_starts(arguments) if "serve-start" in wanted else (),
        _comparison(arguments) if "lmdeploy" in wanted else (),
        _first_hour(arguments, mesh) if "first-hour" in wanted else (),
        _workloads(arguments, mesh, [name for name in wanted if name in WORKLOADS]),
        _grammars(arguments, mesh) if "grammar" in wanted else (),
        _scoring(arguments, mesh) if "score" in wanted else (),
        _server(arguments, mesh) if "serve" in wanted else (),
        _training(arguments, mesh) if "replay" in wanted else (),
        _loss(arguments, mesh) if "loss" in wanted else (),
        _decoder(arguments, mesh) if "decoder" in wanted else (),
        _self_draft(arguments, mesh) if "self-draft" in wanted else (),
        _rejection(arguments) if "rejection" in wanted else (),
    ):
        if not isinstance(item, str):
            results.append(item._asdict())
            item = item.row()
        print(item, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))


# Each of these yields headings and results.


def _workloads(arguments: argparse.Namespace, mesh: Mesh | None, names: list[str]) -> Iterator[Any]:
    given = {name: value for name in _FLOAT8 if (value := getattr(arguments, name))}
    workloads = {name: replace(WORKLOADS[name].shrunk(arguments.shrink), **given) for name in names}

    def weights_of(name: str) -> tuple[Any, str | None]:
        return arguments.model or workloads[name].model, workloads[name].quantize

    def size_of(name: str) -> tuple[Any, ...]:
        config = jetjax.ModelConfig.from_dict(workloads[name].model)
        model = () if arguments.model else (count_weights(config), config.causal)
        return *model, workloads[name].quantize or "", cached_tokens(workloads[name])

    # A device's peak memory cannot be reset, so the smallest model and cache go first.
    for (model, quantize), group in itertools.groupby(sorted(names, key=size_of), weights_of):
        params = jetjax.init(model, mesh=mesh, quantize=quantize)
        ceilings = ceilings_of(devices.default_device(), params.dtype)
        yield _heading(HEADER, params)
        for name in group:
            yield measure(
                name, workloads[name], params, arguments.backend, arguments.runs, ceilings
            )
        del params  # Before the next model is made.


def _starts(arguments: argparse.Namespace) -> Iterator[Any]:
    yield _heading(start.HEADER)
    yield from start.measure_starts(arguments.model or start.FIRST_CALL.model, arguments.shrink)


def _server_starts(arguments: argparse.Namespace) -> Iterator[Any]:
    yield _heading(server_start.HEADER)
    model = arguments.model or start.FIRST_CALL.model
    yield from server_start.measure_server_starts(
        model, arguments.tokenizer, arguments.backend, arguments.shrink
    )


def _comparison(arguments: argparse.Namespace) -> Iterator[Any]:
    engines = arguments.engines or comparison.ENGINES
    commands = comparison.worker_commands(engines, arguments.lmdeploy_python)
    given: dict[str, Any] = {}
    if arguments.model is not None:
        path = Path(arguments.model).expanduser()
        given["model"] = read_json(path / "config.json" if path.is_dir() else path)
    workloads = {
        name: replace(COMPARED[name].shrunk(arguments.shrink), **given)
        for name in arguments.only or COMPARED
    }
    own_bytes = (devices.default_device().memory_stats() or {}).get("bytes_limit", math.inf)
    card_bytes = own_bytes / process.memory_share()
    yield _heading(comparison.HEADER)
    yield from comparison.compare(
        workloads, commands, card_bytes, arguments.backend, arguments.runs
    )


def _first_hour(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or WORKLOADS["batch"].model, mesh=mesh)
    yield _heading(first_hour.HEADER, params)
    yield from first_hour.measure_calls(params, arguments.shrink)
    jetjax.release()


def _grammars(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    batch = WORKLOADS["batch"].shrunk(arguments.shrink)
    params = jetjax.init(arguments.model or batch.model, mesh=mesh)
    params = grammar.with_tokenizer(params, arguments.tokenizer)
    yield _heading(grammar.HEADER, params)
    yield from grammar.measure_grammars(params, batch, arguments.backend, arguments.runs)


def _scoring(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or WORKLOADS["batch"].model, mesh=mesh)
    ceilings = ceilings_of(devices.default_device(), params.dtype)
    yield _heading(scoring.HEADER, params)
    sizes = (arguments.runs, arguments.shrink)
    yield from scoring.measure_scoring(params, arguments.backend, *sizes, ceilings)


def _server(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    batch = WORKLOADS["batch"].shrunk(arguments.shrink)
    params = jetjax.init(arguments.model or batch.model, mesh=mesh)
    yield _heading(serve.HEADER, params)
    yield serve.measure_server(params, batch, arguments.backend, arguments.runs)


def _training(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or WORKLOADS["batch"].model, mesh=mesh)
    yield _heading(training.HEADER, params)
    yield from training.measure_gradients(params, arguments.runs, arguments.shrink)


def _loss(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or WORKLOADS["batch"].model, mesh=mesh)
    ceilings = ceilings_of(devices.default_device(), params.dtype)
    ceilings = ceilings._replace(flops=ceilings.flops * (mesh.size if mesh else 1))
    yield _heading(training.HEADER, params)
    yield from training.measure_losses(params, arguments.runs, arguments.shrink, ceilings)


def _decoder(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or decoder.WORKLOAD.model, mesh=mesh)
    yield _heading(decoder.HEADER, params)
    yield decoder.measure_decoder(params, arguments.backend, arguments.runs, arguments.shrink)


def _self_draft(arguments: argparse.Namespace, mesh: Mesh | None) -> Iterator[Any]:
    params = jetjax.init(arguments.model or self_draft.WORKLOAD.model, mesh=mesh)
    yield _heading(self_draft.HEADER, params)
    yield self_draft.measure_self_draft(params, arguments.backend, arguments.runs, arguments.shrink)


def _rejection(arguments: argparse.Namespace) -> Iterator[Any]:
    yield _heading(rejection.HEADER)
    sizes = (arguments.runs, arguments.shrink)
    yield from rejection.measure_rejection(arguments.backend, devices.default_device(), *sizes)


def _heading(columns: str, params: jetjax.Params | None = None) -> str:
    model = "" if params is None else f", {params.dtype}, random {params!r}"
    return f"{devices.default_device().device_kind}{model}\n{columns}"
