"""Converts between a Hugging Face checkpoint's tensors and the transformer's weights."""

import functools
import math
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Integer

from jetjax.model.config import ModelConfig
from jetjax.model.quantization import Format
from jetjax.model.sharding import put
from jetjax.model.weights import PARTS, WEIGHTS, Weights, group_axis, weight_shapes
from jetjax.progress import progress_bar

type Values = Float[np.ndarray, "..."]

_FLOATS = ("F32", "F16", "BF16")
# transformers 5 can store all of a layer's experts in one tensor.
_FUSED = {"experts_gate_up": "gate_up_proj", "experts_down": "down_proj"}
_READ_AHEAD = 4  # Weights that are read while an earlier one is copied to its device.


class Packing(NamedTuple):
    """Reads a tensor of four bits as `Packed` lays it out, but with its groups after its rows."""

    format: Format
    values: Callable[[], Integer[np.ndarray, "rows bytes"]]
    scales: Callable[[], Float[np.ndarray, "rows groups"]]
    zeros: Callable[[], Integer[np.ndarray, "rows groups"] | None]
    order: Integer[np.ndarray, "features"] | None


class Tensor(NamedTuple):
    """A tensor of a checkpoint, which is read only when it is needed."""

    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.
    origin: str  # For messages.
    read: Callable[[], Values]
    packing: Packing | None = None


class Source(NamedTuple):
    """Where one weight comes from: pieces that are cut into `groups` and interleaved by group."""

    tensors: dict[str, tuple[int, ...]]
    groups: int
    shape: tuple[int, ...]
    sections: tuple[int, ...] = ()  # The rows of each piece, where one tensor holds them all.

    def join(self, tensors: Iterable[Values], dtype: np.dtype) -> Values:
        if self.sections:
            tensors = np.split(next(iter(tensors)), np.cumsum(self.sections)[:-1])
        joined = np.empty(self.shape, dtype)
        flat, start = joined.reshape(self.groups, -1), 0
        for tensor in tensors:
            part = tensor.reshape(self.groups, -1)
            flat[:, start : start + part.shape[1]] = part
            start += part.shape[1]
        return joined

    def split(self, weight: Values) -> dict[str, Values]:
        """The tensors that `weight` was made from."""
        sections: list[tuple[int, ...]] = [(rows, self.shape[-1]) for rows in self.sections]
        shapes = sections or list(self.tensors.values())
        ends = np.cumsum([math.prod(shape) // self.groups for shape in shapes])
        parts = np.split(weight.reshape(self.groups, -1), ends[:-1], axis=1)
        pieces = [
            np.ascontiguousarray(p).reshape(shape) for p, shape in zip(parts, shapes, strict=True)
        ]
        return dict(
            zip(self.tensors, [np.concatenate(pieces)] if self.sections else pieces, strict=True)
        )


def tensor_names(config: ModelConfig, weight: str) -> tuple[str, ...]:
    return config.family.names.tensors.get(weight, WEIGHTS[weight].tensors)


def sources(config: ModelConfig, present: Container[str] = ()) -> Iterator[Source]:
    """Yields where each leaf of `weight_shapes(config)` lies in a checkpoint, in order.

    Experts come from one fused tensor if its name is in `present`.
    """
    for path, leaf in jax.tree.leaves_with_path(weight_shapes(config)):
        *layer, name = (entry.key for entry in path)
        number, parts = "".join(layer).removeprefix("layer_"), tensor_names(config, name)
        if layer and "{layer}" not in parts[0]:
            parts = tuple(config.family.names.layer + part for part in parts)
        fused = parts[0].partition("{expert}")[0].format(layer=number) + _FUSED.get(name, "")
        if name in _FUSED and fused in present:
            rows = math.prod(leaf.shape[1:-1])
            yield Source({fused: (leaf.shape[0], rows, leaf.shape[-1])}, 1, leaf.shape)
            continue
        names = [
            part.format(layer=number, expert=expert)
            for expert in range(leaf.shape[0] if name in _FUSED else 1)
            for part in parts
        ]
        if not name.startswith("qkv"):
            yield Source(dict.fromkeys(names, leaf.shape[-2:]), 1, leaf.shape)
            continue
        groups, rest = config.num_key_value_heads, leaf.shape[3:]
        sizes = tuple(n * config.head_dim for n in (config.num_attention_heads, groups, groups))
        if len(names) == 1:
            yield Source({names[0]: (sum(sizes), *rest)}, groups, leaf.shape, sizes)
        else:
            yield Source(
                {n: (size, *rest) for n, size in zip(names, sizes, strict=True)}, groups, leaf.shape
            )


def named_sources(
    config: ModelConfig, present: Container[str] = ()
) -> Iterator[tuple[tuple[str, ...], Source]]:
    """Yields each of `sources` with its weight's path in the tree."""
    paths = (path for path, _ in jax.tree.leaves_with_path(weight_shapes(config)))
    for path, source in zip(paths, sources(config, present), strict=True):
        yield tuple(entry.key for entry in path), source


def with_tied_embedding[T](tensors: Mapping[str, T], config: ModelConfig) -> dict[str, T]:
    """Renames a tied head to the embedding, since a checkpoint may hold either."""
    [embedding], [head] = (tensor_names(config, name) for name in ("embedding", "head"))
    if config.tie_word_embeddings and embedding not in tensors and head in tensors:
        return {embedding if name == head else name: tensor for name, tensor in tensors.items()}
    return dict(tensors)


def with_mask_row(
    tensors: Mapping[str, Tensor], config: ModelConfig, mask: int
) -> dict[str, Tensor]:
    """Grows an embedding and a head that end just before the id `mask` to the config's size.

    A new row is the mean of the others, so its logit is never the highest.
    """

    def read(tensor: Tensor) -> Values:
        old = tensor.read()
        mean = old.mean(axis=0, dtype=np.float64).astype(old.dtype)
        return np.concatenate([old, np.tile(mean, (config.vocab_size - mask, 1))])

    result = dict(tensors)
    for weight in ("embedding", "head"):
        [name] = tensor_names(config, weight)
        if (tensor := tensors.get(name)) and tensor.shape == (mask, config.hidden_size):
            shape = (config.vocab_size, config.hidden_size)
            result[name] = Tensor(
                shape, tensor.dtype, tensor.origin, functools.partial(read, tensor)
            )
    return result


def with_experts_apart(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Splits fused experts into a tensor for each projection, which is what an adapter names."""
    result = dict(tensors)
    read_fused = functools.lru_cache(maxsize=1)(lambda name: tensors[name].read())

    def read(name: str, index: int, shape: tuple[int, ...]) -> Values:
        return read_fused(name).reshape(-1, *shape)[index]

    for fused, apart in zip(sources(config, tensors), sources(config), strict=True):
        name, shape = next(iter(fused.tensors.items()))
        if fused != apart and tensors[name].shape == shape:
            whole = result.pop(name)
            for index, (part, own) in enumerate(apart.tensors.items()):
                reader = functools.partial(read, name, index, own)
                result[part] = whole._replace(shape=own, read=reader)
    return result


def read_weights(
    tensors: Mapping[str, Tensor], config: ModelConfig, targets: Weights, progress: bool | None
) -> Iterator[jax.Array]:
    """Checks every tensor's header, then yields each weight in turn, placed as `targets` says."""
    places = jax.tree.leaves_with_path(targets)
    wanted = dict(named_sources(config, tensors))
    shapes = {name: shape for source in wanted.values() for name, shape in source.tensors.items()}
    for name in filter(tensors.__contains__, shapes):
        shape, dtype, origin, *_ = tensors[name]
        if shape != shapes[name]:
            raise ValueError(
                f"tensor {name} in {origin} has shape {list(shape)}, "
                f"but the config calls for {list(shapes[name])}"
            )
        if dtype not in _FLOATS:
            raise ValueError(
                f"tensor {name} in {origin} has dtype {dtype}, and only {', '.join(_FLOATS)} are "
                "supported, or quantized ones with a quantization_config"
            )
    check_names("checkpoint", tensors, shapes, config, lambda name: tensors[name].read())

    def read(path: Any, place: jax.ShapeDtypeStruct) -> np.ndarray:
        *layer, leaf = (entry.key for entry in path)
        weight, part = PARTS.get(leaf, (leaf, ""))
        source = wanted[*layer, weight]
        own = [tensors[name] for name in source.tensors]
        if part or place.dtype.kind in "iu":
            packings = [tensor.packing for tensor in own if tensor.packing]
            return _join_packed(source, packings, part, group_axis(weight), place)
        if len(own) == source.groups == 1:  # There is nothing to join, so a copy is spared.
            return own[0].read().astype(place.dtype, copy=False).reshape(source.shape)
        return source.join((tensor.read() for tensor in own), place.dtype)

    total = sum(place.size * place.dtype.itemsize for _, place in places)
    with progress_bar(progress, desc="Loading", total=total, unit="B", unit_scale=True) as bar:
        for (_, place), joined in zip(places, _read_ahead(read, places), strict=True):
            yield put(joined, place.sharding).block_until_ready()
            bar.update(joined.nbytes)


def _read_ahead(read: Callable[..., np.ndarray], items: Iterable[Any]) -> Iterator[np.ndarray]:
    """Yields `read(*item)` for each item in order, while other threads read the next few."""
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(_READ_AHEAD, "jetjax-load") as pool:
        for item in items:
            pending.append(pool.submit(read, *item))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _join_packed(
    source: Source, packings: list[Packing], part: str, axis: int, place: jax.ShapeDtypeStruct
) -> np.ndarray:
    """One part of a weight of four bits, or with "" its values. `axis` is that of its groups."""
    if part == "order":  # The tensors of one expert share theirs.
        experts, in_order = math.prod(place.shape[:-1]), np.arange(place.shape[-1])
        firsts = packings[:: len(packings) // experts]
        orders = [in_order if packing.order is None else packing.order for packing in firsts]
        return np.array(orders, place.dtype).reshape(place.shape)
    if not part:
        return source._replace(shape=place.shape).join((p.values() for p in packings), place.dtype)
    groups = place.shape[axis]
    pieces: Any = (p.scales() if part == "group_scale" else p.zeros() for p in packings)
    pieces = (piece.repeat(groups // piece.shape[1], axis=1) for piece in pieces)
    joined = source._replace(shape=(*source.shape[:-1], groups)).join(pieces, place.dtype)
    return np.ascontiguousarray(np.moveaxis(joined, -1, axis))


def check_names(
    holder: str,
    names: Collection[str],
    wanted: Collection[str],
    config: ModelConfig,
    read: Callable[[str], Values],
) -> None:
    """Raises an error for missing or unused tensors. `holder` names their container in it."""
    [embedding], [head] = (tensor_names(config, name) for name in ("embedding", "head"))
    where = "in config.json or jetjax.load"
    if missing := sorted({*wanted} - {*names}):
        hint = f". If it is tied, set tie_word_embeddings=True {where}" if missing == [head] else ""
        raise ValueError(f"the {holder} is missing {some_tensors(missing)}{hint}")
    # Older checkpoints store the rotary frequencies, and some tied ones store the head too.
    unused = {name for name in {*names} - {*wanted} if not name.endswith(".inv_freq")}
    unused = {name for name in unused if not name.startswith(config.family.names.skipped)}
    if config.tie_word_embeddings and head in unused:
        unused.remove(head)
        one, other = read(head), read(embedding)  # On a device, they are compared there.
        if one.shape != other.shape or (one != other).any():
            raise ValueError(
                f"the config ties {head} to the embedding, but the {holder} holds a different "
                f"one. To use it, set tie_word_embeddings=False {where}"
            )
    if unused:
        raise ValueError(f"the config has no use for the {holder}'s {some_tensors(sorted(unused))}")


def some_tensors(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"tensor {', '.join(names[:3])}{more}"
