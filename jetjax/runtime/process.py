"""Every setting that jetjax changes for the whole process. docs/gpus.md lists them.

With `JETJAX_PROCESS_SETTINGS=0` in the environment, jetjax changes none of them for speed's sake.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_ASYNC_DISPATCH = "PJRT_GPU_ENABLE_ASYNC_DISPATCH"
_MAX_CACHE_BYTES = 4 << 30
# JAX still reads the second, which is deprecated, and refuses to start if both are set.
_SHARE_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_DEFAULT_SHARE = 0.75
_MAX_SHARE = 0.95  # CUDA needs the rest.

logger = logging.getLogger("jetjax")


def _may_tune() -> bool:
    return os.environ.get("JETJAX_PROCESS_SETTINGS") != "0"


def jax_has_started() -> bool:
    """Whether JAX has looked for devices yet. It reads its settings for GPUs only then.

    JAX has no public function for this, but from then on it refuses a new number of CPU devices.
    """
    config: Any = jax.config
    count = config.jax_num_cpu_devices
    try:
        config.update("jax_num_cpu_devices", max(count, 0) + 1)
    except RuntimeError:
        return True
    config.update("jax_num_cpu_devices", count)
    return False


@functools.cache
def dispatches_in_thread() -> bool:
    """Whether XLA launches a GPU's programs from a thread of its own, beside Python's work.

    If JAX has yet to start, this starts it that way. `make_mesh` does not, since such launches
    have been tested on one GPU only.
    """
    if _ASYNC_DISPATCH in os.environ:
        return os.environ[_ASYNC_DISPATCH] == "1"
    if not _may_tune() or jax_has_started() or jax.distributed.is_initialized():
        return False
    os.environ[_ASYNC_DISPATCH] = "1"
    try:
        jax.devices()
    finally:
        os.environ.pop(_ASYNC_DISPATCH, None)  # Child processes decide for themselves.
    return True


def turn_on_compilation_cache() -> None:
    """Gives JAX's compilation cache a folder, unless the user has chosen one or turned it off."""
    config: Any = jax.config
    chosen = config.jax_compilation_cache_dir is not None
    if chosen or not config.jax_enable_compilation_cache or not _may_tune():
        return
    with contextlib.suppress(OSError, RuntimeError):  # The latter without a home folder.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jetjax"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            _warn_of(folder)
        elif os.access(folder, os.W_OK):
            if config.jax_compilation_cache_max_size == -1:
                config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
            if config.jax_persistent_cache_min_compile_time_secs == 1:
                config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
            config.update("jax_compilation_cache_dir", str(folder))


def _is_private(folder: Path) -> bool:
    """Whether only this user can put programs there. Windows has no such owners and modes."""
    status = folder.stat()
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


@functools.cache
def _warn_of(folder: Path) -> None:
    logger.warning(
        "compiled programs are not kept in %s, since other users can write to it. Delete that "
        "folder, or set XDG_CACHE_HOME to one of your own",
        folder,
    )


@contextlib.contextmanager
def share_the_interpreter() -> Iterator[None]:
    """Has threads take shorter turns at the interpreter's lock.

    A step takes the lock several times, and would wait 5 ms for each.
    """
    usual = sys.getswitchinterval()
    if _may_tune():
        sys.setswitchinterval(min(usual, 0.0005))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def memory_share() -> float:
    """The fraction of a GPU's memory that JAX takes when it starts."""
    return float(next(filter(None, map(os.environ.get, _SHARE_VARIABLES)), _DEFAULT_SHARE))


def claim_memory_share(share: float) -> None:
    """Sets that fraction, unless the user has set it or JAX has already started."""
    if not jax_has_started() and not any(map(os.environ.get, _SHARE_VARIABLES)):
        os.environ[_SHARE_VARIABLES[0]] = str(min(share, _MAX_SHARE))


def environment_with_share(share: float) -> dict[str, str]:
    """The environment for a child process whose JAX takes this fraction of a GPU's memory."""
    kept = {name: value for name, value in os.environ.items() if name not in _SHARE_VARIABLES}
    return kept | {_SHARE_VARIABLES[0]: f"{min(share, _MAX_SHARE):.3f}"}


@contextlib.contextmanager
def hidden(name: str) -> Iterator[None]:
    """Unsets a variable within the block."""
    value = os.environ.pop(name, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[name] = value
