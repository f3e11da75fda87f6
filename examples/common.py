"""What the three examples share: their options, their data, and the folder of a run."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from jaxtyping import Int

import jetjax

type Chat = list[dict[str, Any]]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("model", help='a folder, a hub id or "demo"')
    parser.add_argument("data", type=Path, help="a JSONL file")
    parser.add_argument("out", type=Path, help="the run's folder; a stopped run continues there")
    parser.add_argument("--steps", type=positive, default=1000, help="optimiser steps")
    parser.add_argument("--batch", type=positive, default=8, help="rows or prompts in a step")
    parser.add_argument("--learning-rate", type=float, default=2e-4, help="at its peak")
    parser.add_argument("--rank", type=positive, default=16, help="of the LoRA")
    parser.add_argument("--held-out", type=positive, default=64, help="last lines, not trained on")
    parser.add_argument("--every", type=positive, default=100, help="steps between checkpoints")
    parser.add_argument("--mesh-data", type=positive, default=1, help="devices to train on")
    parser.add_argument("--seed", type=int, default=0, help="of the LoRA, the order and the noise")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def read_jsonl(path: Path, *keys: str) -> list[dict[str, Any]]:
    """The objects of a JSONL file, each of which must have `keys`."""
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line.decode("utf-8-sig"))
        except ValueError as error:
            raise SystemExit(f"line {number} of {path} is not JSON in UTF-8: {error}") from None
        if not isinstance(record, dict) or not all(record.get(key) is not None for key in keys):
            raise SystemExit(f"line {number} of {path} must be an object with {' and '.join(keys)}")
        records.append(record)
    return records


def as_chat(prompt: str | Chat) -> Chat:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]


def hold_out[Item](items: list[Item], count: int) -> tuple[list[Item], list[Item]]:
    """The items to train on, and the last `count`."""
    if count >= len(items):
        raise SystemExit(f"--held-out {count} leaves none of the {len(items)} lines to train on")
    return items[:-count], items[-count:]


def rows_for(step: int, count: int, args: argparse.Namespace) -> Int[np.ndarray, "batch"]:
    """Which of `count` rows a step takes. Each epoch has its own order, which needs no state."""
    epochs, places = np.divmod(step * args.batch + np.arange(args.batch), count)
    orders = {e: np.random.default_rng([args.seed, e]).permutation(count) for e in set(epochs)}
    return np.array([orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)])


def make_optimiser(args: argparse.Namespace) -> optax.GradientTransformation:
    warm_up = args.steps // 20
    rate = optax.warmup_cosine_decay_schedule(0, args.learning_rate, warm_up, args.steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate, b2=0.95))


def open_run(args: argparse.Namespace, records: list[dict[str, Any]]) -> None:
    """Makes the run's folder, or checks that the run in it had the same options and data."""
    free_to_change = ("out", "every", "mesh_data", "at_once")
    settings = {name: value for name, value in vars(args).items() if name not in free_to_change}
    settings["data"] = hashlib.sha256(json.dumps(records, sort_keys=True).encode()).hexdigest()
    path = args.out / "settings.jsonl"
    if not path.exists():
        write_jsonl(path, [settings])
    [earlier] = read_jsonl(path)
    if changed := [name for name in settings if settings[name] != earlier.get(name)]:
        raise SystemExit(f"the run in {args.out} has another {changed[0]}: choose a new folder")
    if (args.out / "adapter").exists():
        print(f"This run has finished. Its adapter is in {args.out / 'adapter'}")
        raise SystemExit


def write_jsonl(path: Path, records: list[dict[str, Any]]) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".unfinished")
    unfinished.write_text("".join(json.dumps(record) + "\n" for record in records))
    unfinished.replace(path)


def resume[State](args: argparse.Namespace, state: State) -> tuple[Any, State, int]:
    """The run's `CheckpointManager`, and its latest state and step, or else `state` and 0."""
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(args.out.resolve() / "checkpoints", options=options)
    if (step := manager.latest_step()) is None:
        return manager, state, 0
    print(f"Resuming from step {step}")
    return manager, manager.restore(step, args=ocp.args.StandardRestore(state)), step


def mean_loss(
    params: jetjax.Params, data: jetjax.ChatBatch, batch: int, block_length: int | None = None
) -> float:
    """The loss of all rows, in nats a token. Every call uses the same masks."""
    empty_rows = -len(data.lengths) % batch  # So that the last batch needs no other program.
    padded = [np.pad(array, [(0, empty_rows)] + [(0, 0)] * (array.ndim - 1)) for array in data]
    total = 0.0
    for start in range(0, len(data.lengths), batch):
        rows = jetjax.ChatBatch(*(array[start : start + batch] for array in padded))
        key = jax.random.key(start)
        loss = jetjax.diffusion_loss(params, key=key, block_length=block_length, **rows._asdict())
        total += float(loss) * rows.answer_mask.sum()
    return total / data.answer_mask.sum()


def export(adapter: jetjax.lora.Adapter, args: argparse.Namespace, base: str | None = None) -> None:
    folder = Path(args.model).expanduser()
    own = str(folder.resolve()) if folder.is_dir() and args.model != "demo" else args.model
    jetjax.lora.export(adapter, args.out / "adapter", base=base or own)
    print(f"Done. Try it with: jetjax chat --model {args.out / 'adapter'}")
