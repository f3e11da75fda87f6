"""What makes a start fast: programs kept on disk, and compiled before they are needed."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax.compilations import watch_compilations
from jetjax.engine.programs import disk_cache
from jetjax.engine.programs.background import BackgroundCompiler, wait_until_quiet
from jetjax.engine.sizing import ResolvedConfig
from tests.helpers import GOLDEN, assert_same, config, cpu_mesh, ids, output_of_python, small_engine

SETTINGS = ("jax_compilation_cache_dir", "jax_enable_compilation_cache")
SETTINGS += ("jax_compilation_cache_max_size", "jax_persistent_cache_min_compile_time_secs")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """No folder has been chosen yet."""
    before = {name: getattr(jax.config, name) for name in SETTINGS}
    jax.jit(lambda: 0)()  # JAX opens its cache once, and is to keep the one that tests share.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)


def test_importing_loads_no_gpu_library():
    code = "import sys, jetjax; print(*sys.modules)"
    modules = output_of_python("-c", code).split()
    assert "jetjax.model.layer" in modules
    assert not {"jax.experimental.pallas.mosaic_gpu", "triton"} & set(modules)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("", "['1'] True None"),
        ("os.environ[name] = '0'", "['0'] False 0"),
        ("jetjax.make_mesh()", "[None] False None"),
    ],
)
def test_launches_are_asynchronous_if_jetjax_starts_jax_for_one_device(first, expected):
    code = f"""
import os, jax.extend, jetjax
name, seen = "PJRT_GPU_ENABLE_ASYNC_DISPATCH", []
os.environ.pop(name, None)
jax.extend.backend.register_backend_factory("spy", lambda: seen.append(os.environ.get(name)))
{first}
jetjax.devices.default_device()
print(seen, jetjax.devices.dispatches_in_thread(), os.environ.get(name))"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert printed.strip() == expected


def test_the_cache_is_on_by_default(home):
    disk_cache.turn_on()
    assert jax.config.jax_compilation_cache_dir == str(home / "jetjax")


@pytest.mark.parametrize("case", ["own folder", "turned off", "no room"])
def test_the_cache_respects_the_user(home, case):
    chosen = "/their/folder" if case == "own folder" else None
    jax.config.update("jax_compilation_cache_dir", chosen)
    jax.config.update("jax_enable_compilation_cache", case != "turned off")
    if case == "no room":
        (home / "jetjax").write_text("a file in the way")
    disk_cache.turn_on()
    assert jax.config.jax_compilation_cache_dir == chosen
    assert not (home / "jetjax").is_dir()


def test_a_lowered_program_is_reused_only_while_it_is_the_same_and_sound(home, monkeypatch):
    disk_cache.turn_on()
    export, exports = jax.export.export, []
    monkeypatch.setattr(jax.export, "export", lambda *a, **k: exports.append(1) or export(*a, **k))
    platform = jax.export.default_export_platform()

    def run(factors):
        def scale(pair):
            return [pair["x"] * jnp.asarray(factors), None]

        once = jax.jit(lambda x: disk_cache.lowered_once(scale, platform, {"x": x}))
        [result, nothing] = once(np.ones(2, np.float32))
        assert nothing is None
        return result.tolist(), len(exports)

    assert run(np.float32([1, 2])) == run(np.float32([1, 2])) == ([1, 2], 1)
    assert run(np.float32([1, 3])) == ([1, 3], 2)
    for file in (home / "jetjax" / "lowered").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert run(np.float32([1, 2])) == run(np.float32([1, 2])) == ([1, 2], 3)


@pytest.mark.parametrize("tensor", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_programs_that_were_compiled_ahead_are_not_compiled_again(monkeypatch, tensor):
    mesh = cpu_mesh(tensor=tensor) if tensor > 1 else None
    params = jetjax.load(GOLDEN / "sdar", dtype="float32", mesh=mesh, rms_norm_eps=1.1e-6)
    monkeypatch.setattr(ResolvedConfig, "compiles_ahead", True)
    compiled = []

    def record(event, _, fun_name="", **__):
        if event.endswith("/backend_compile_duration"):
            compiled.append(fun_name)

    with small_engine(params, max_step_tokens=600) as engine:
        engine.submit(ids(9), config())
        wait_until_quiet()
        jax.monitoring.register_event_duration_secs_listener(record)
        while engine.has_work:
            updates = engine.step()
        jax.monitoring.unregister_event_duration_listener(record)
        names = " ".join(compiled)
        assert not any(slow in names for slow in ("forward", "head", "draw", "threshold")), names
        with watch_compilations() as again:
            assert_same(engine.generate([ids(9)], config()), [updates[-1].completion])
        assert again.count == 0
    # Another engine of these shapes asks for nothing.
    monkeypatch.setattr(BackgroundCompiler, "compile", None)
    with small_engine(params, max_step_tokens=600) as engine:
        engine.generate([ids(9)], config())
