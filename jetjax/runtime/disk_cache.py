"""Keeps programs on disk, so that a new process starts in seconds.

JAX's own cache spares the compiler, but lowers every kernel to find its key: seconds of
Python for each size of pass. So the model's lowered passes are kept too, keyed by their jaxpr.
That does not show all that a user's code depends on, so such code must never be kept here.
"""

import contextlib
import functools
import hashlib
import re
import secrets
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_kernels
from jetjax.runtime import kernels
from pallas_kernels import triton_launch

_COMPILERS = ("jax", "jaxlib", "jax-triton", "triton")
_MOST_LOWERED_BYTES = 256 << 20
_KERNEL_CALLS = [
    jax.export.DisabledSafetyCheck.custom_call(name)
    for name in (kernels.MOSAIC_CALL, triton_launch.CUSTOM_CALL)
]


def lowered_once(function: Callable[..., Any], platform: str, *arguments: Any) -> Any:
    """`function(*arguments)`, under `jit` on one device."""
    config: Any = jax.config
    folder = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    if not folder or "://" in folder:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    jitted = jax.jit(lambda *arrays: function(*jax.tree.unflatten(structure, arrays)))
    traced = jitted.trace(*shapes)
    path = Path(folder) / "lowered" / _key(traced.jaxpr, platform)
    if (exported := _read(path)) is None:
        # Only leaves, since `serialize` refuses a pytree of our own classes.
        flat = jax.jit(lambda *arrays: jax.tree.leaves(jitted(*arrays)))
        exported = jax.export.export(flat, platforms=[platform], disabled_checks=_KERNEL_CALLS)(
            *shapes
        )
        kernels.compile_side_by_side(exported)
        _write(path, data := bytes(exported.serialize()))
        # Under jax 0.12, only a program that has been read back drops its unused arguments. If this
        # process kept them, the next one would not find its compiled program in JAX's cache.
        exported = jax.export.deserialize(bytearray(data))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), exported.call(*leaves))


def _key(jaxpr: Any, platform: str) -> str:
    text = re.sub(r" at 0x[0-9a-f]+", "", f"{platform} {_versions()} {jaxpr}")
    constants = (np.asarray(constant).tobytes() for constant in jaxpr.consts)
    return hashlib.sha256(b"".join([text.encode(), *constants])).hexdigest()


@functools.cache
def _versions() -> str:
    """The compilers' versions and a hash of our source, since a printed jaxpr omits details."""
    folders = (Path(__file__).parents[1], Path(pallas_kernels.__file__).parent)
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    found = (each for name in _COMPILERS for each in metadata.distributions(name=name))
    return " ".join([source, *(each.version for each in found)])


def _read(path: Path) -> jax.export.Exported | None:
    """Reads a lowered program. None for a file that is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    sound = data[:32] == hashlib.sha256(data[32:]).digest()
    return jax.export.deserialize(bytearray(data[32:])) if sound else None


def _write(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):  # A full disk only costs the next start its speed.
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{secrets.token_hex(4)}")
        unfinished.write_bytes(hashlib.sha256(data).digest() + data)
        unfinished.replace(path)
        _trim(path.parent)


def _trim(folder: Path) -> None:
    """Deletes the files that were written longest ago, down to the limit."""
    files, kept = [(file.stat(), file) for file in folder.iterdir()], 0
    for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
        kept += status.st_size
        if kept > _MOST_LOWERED_BYTES:
            file.unlink(missing_ok=True)
