"""`load` and `init`: the two ways to get `Params`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jetjax import checks, memory
from jetjax.jax_settings import own_settings
from jetjax.model.config import ModelConfig, as_ids, with_overrides
from jetjax.model.files import Checkpoint, read_json
from jetjax.model.float8 import check_quantize, round_to_float8
from jetjax.model.params import Params, plan_weights, random_weights
from jetjax.model.saving import Saved, is_saved
from jetjax.model.sharding import Placement
from jetjax.model.tensors import read_weights
from jetjax.model.tokenizer import Tokenizer, load_tokenizer, with_token_range
from jetjax.model.transformer import Weights

DEMO_FOLDER = Path(__file__).parents[1] / "demo" / "checkpoint"


def load(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    revision: str | None = None,
    progress: bool | None = None,
    **overrides: Any,
) -> Params:
    """Loads a hub id, a Hugging Face folder, a folder from `save`, or `"demo"`.

    It needs no torch and runs no code from the checkpoint. `dtype` defaults to bfloat16 on a GPU
    and float32 on a CPU. `overrides` fill or replace values of `config.json`, such as
    `mask_token_id=` or `block_length=`. `quantize="fp8"` rounds the layers' products to float8.
    """
    if source == "demo":
        source, progress = _demo_folder(), bool(progress)
    checkpoint = Checkpoint(source, revision)
    if is_saved(checkpoint.folder):
        saved = Saved.open(checkpoint.folder)
        config, tokenizer = saved.describe(overrides)
        return _make(config, tokenizer, saved.read_weights, dtype, mesh, quantize)
    values = _mark_dllm_var(read_json(checkpoint.folder / "config.json"), source)
    values = with_overrides(values, overrides)
    config, tokenizer = _describe(checkpoint.folder, values, trained=True)
    if "eos_token_id" in overrides:
        config = dataclasses.replace(config, stop_token_ids=as_ids(overrides["eos_token_id"]))

    def read(targets: Weights) -> Weights:
        return read_weights(checkpoint.weight_files(progress), config, targets, progress)

    return _make(config, tokenizer, read, dtype, mesh, quantize)


def init(
    config: ModelConfig | Mapping[str, Any] | str | os.PathLike[str],
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    quantize: str | None = None,
) -> Params:
    """Random weights for a `ModelConfig`, or for a `config.json` given as a path or a dict.

    A tokenizer that lies beside a file of that name is loaded too.
    """
    tokenizer = None
    if isinstance(config, str | os.PathLike):
        path = Path(config).expanduser()
        path = path / "config.json" if path.is_dir() else path
        config = read_json(path)
        if path.name == "config.json":
            config, tokenizer = _describe(path.parent, config, trained=False)
    if isinstance(config, Mapping):
        config = ModelConfig.from_dict(config)
    if not isinstance(config, ModelConfig):
        raise ValueError(f"config must be a ModelConfig, a dict or a path, not {config!r:.80}")
    seed = checks.whole_number("seed", seed, 0, 2**32 - 1)
    draw = functools.partial(random_weights, config, seed)
    return _make(config, tokenizer, draw, dtype, mesh, quantize)


def read_config(source: str | os.PathLike[str]) -> ModelConfig:
    """The shape of what `load` would load, without the ids that only its tokenizer knows."""
    folder = Checkpoint(_demo_folder() if source == "demo" else source).folder
    if is_saved(folder):
        return Saved.open(folder).describe({})[0]
    return ModelConfig.from_dict(_mark_dllm_var(read_json(folder / "config.json"), source))


@own_settings()
def _make(
    config: ModelConfig,
    tokenizer: Tokenizer | None,
    fill: Callable[[Weights], Weights],
    dtype: DTypeLike | None,
    mesh: Mesh | None,
    quantize: str | None,
) -> Params:
    """`fill` gets each weight's shape, dtype and sharding, and returns the weights."""
    to_float8 = check_quantize(quantize, config)
    with memory.advising("Use a 16-bit dtype or a mesh of more devices, or call jetjax.release()"):
        params = Params(fill(plan_weights(config, dtype, mesh)), config, tokenizer)
        if to_float8:
            round_to_float8(params.weights, params.dtype, Placement.on(mesh, config))
    return params


def _mark_dllm_var(values: dict[str, Any], source: str | os.PathLike[str]) -> dict[str, Any]:
    """Its checkpoints pass for LLaDA's, so only their name tells how they are to be decoded."""
    path = Path(source).expanduser().absolute()
    name = path.parents[1].name if path.parent.name == "snapshots" else path.name
    names = f"{name} {values.get('_name_or_path')}".lower().replace("-", "_")
    if values.get("model_type") == "llada" and "dllm_var" in names:
        return values | {"model_type": "dllm_var"}
    return values


def _demo_folder() -> Path:
    """As with a hub id, the user's own checkpoint in a folder of that name comes first."""
    local = Path("demo")
    has_weights = any(local.glob("*.safetensors")) and (local / "config.json").exists()
    return local if has_weights or is_saved(local) else DEMO_FOLDER


def _describe(
    folder: Path, values: Mapping[str, Any], *, trained: bool
) -> tuple[ModelConfig, Tokenizer | None]:
    """The config, completed with the special tokens that the folder's other files name."""
    config = ModelConfig.from_dict(values)
    tokenizer = load_tokenizer(folder)
    stops = set(config.stop_token_ids)
    if (generation_config := folder / "generation_config.json").exists():
        stops.update(as_ids(read_json(generation_config).get("eos_token_id")))
    if tokenizer is not None:
        stops.update(token for token in tokenizer.find_stop_ids() if token < config.vocab_size)
        config = with_token_range(config, tokenizer)
    if not config.causal and values.get("mask_token_id") is None:
        if tokenizer is not None and (mask := tokenizer.find_mask_id()) is not None:
            config = dataclasses.replace(config, mask_token_id=mask)
        elif trained:
            raise ValueError(
                f"neither the config nor a tokenizer in {folder} names the mask token: "
                "pass mask_token_id="
            )
    return dataclasses.replace(config, stop_token_ids=tuple(sorted(stops))), tokenizer
