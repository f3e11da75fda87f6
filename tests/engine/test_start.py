"""What makes a start fast: programs kept on disk. And what keeps their number down."""

import functools
import gc
import logging
import os
import re
import subprocess
import sys

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import jetjax
from jetjax import samplers
from jetjax.runtime import background, disk_cache, kernels, process, program
from jetjax.sampling.tracing import ignores_padding
from pallas_kernels.attention import Float8Pages
from pallas_kernels.norm import quantize_rows
from tests.helpers import (
    GPU_MODEL,
    assert_same,
    config,
    golden_model,
    ids,
    output_of_python,
    record_programs,
    small_engine,
)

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


def test_importing_loads_no_gpu_grammar_or_server_library():
    code = "import sys, jetjax; print(*sys.modules)"
    modules = output_of_python("-c", code).split()
    assert "jetjax.model.layer" in modules
    assert not {"jax.experimental.pallas.mosaic_gpu", "triton"} & set(modules)
    assert not {"fastapi", "llguidance", "pydantic"} & set(modules)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ("", "['1'] True None"),
        ("os.environ[name] = '0'", "['0'] False 0"),
        ("jetjax.make_mesh()", "[None] False None"),
        ("os.environ['JETJAX_PROCESS_SETTINGS'] = '0'", "[None] False None"),
    ],
)
@pytest.mark.slow
def test_launches_are_asynchronous_if_jetjax_starts_jax_for_one_device(first, expected):
    code = f"""
import os, jax.extend, jetjax
name, seen = "PJRT_GPU_ENABLE_ASYNC_DISPATCH", []
os.environ.pop(name, None)
jax.extend.backend.register_backend_factory("spy", lambda: seen.append(os.environ.get(name)))
{first}
jetjax.runtime.devices.default_device()
print(seen, jetjax.runtime.process.dispatches_in_thread(), os.environ.get(name))"""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert printed.strip() == expected


def test_one_switch_leaves_the_process_as_it_is(home, monkeypatch):
    monkeypatch.setenv("JETJAX_PROCESS_SETTINGS", "0")
    usual = sys.getswitchinterval()
    process.turn_on_compilation_cache()
    with process.share_the_interpreter():
        assert sys.getswitchinterval() == usual
    assert jax.config.jax_compilation_cache_dir is None
    assert not list(home.iterdir())


@pytest.mark.parametrize("sampler", ["dynamic_pmax", "klass", samplers.EndLast("sequential")])
def test_a_sampler_that_could_notice_padding_gets_none(sampler):
    assert ignores_padding("sequential")
    assert not ignores_padding(sampler)


def test_the_cache_is_on_by_default(home):
    process.turn_on_compilation_cache()
    assert jax.config.jax_compilation_cache_dir == str(home / "jetjax")


@pytest.mark.slow
def test_a_second_command_finds_the_models_pass_on_disk(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    command = ("-m", "jetjax", "generate", "--temperature", "0", "Sort: 3, 1, 2")
    first, second = (
        subprocess.run(
            [sys.executable, *command],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"},
            capture_output=True,
            text=True,
        )
        for _ in range(2)
    )
    assert first.stdout == second.stdout == "1, 2, 3\n"
    hit = "cache hit for 'jit_forward'"
    assert hit not in first.stderr
    assert hit in second.stderr
    assert list((tmp_path / "jetjax").glob("jit_forward*"))


@pytest.mark.parametrize("case", ["own folder", "turned off", "no room"])
def test_the_cache_respects_the_user(home, case):
    chosen = "/their/folder" if case == "own folder" else None
    jax.config.update("jax_compilation_cache_dir", chosen)
    jax.config.update("jax_enable_compilation_cache", case != "turned off")
    if case == "no room":
        (home / "jetjax").write_text("a file in the way")
    process.turn_on_compilation_cache()
    assert jax.config.jax_compilation_cache_dir == chosen
    assert not (home / "jetjax").is_dir()


@pytest.mark.parametrize("fault", ["anyone may write", "a group may write", "another owner"])
def test_programs_never_come_from_a_folder_that_others_can_fill(home, monkeypatch, caplog, fault):
    (folder := home / "jetjax").mkdir()
    folder.chmod({"anyone may write": 0o707, "a group may write": 0o770}.get(fault, 0o700))
    if fault == "another owner":
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    process.turn_on_compilation_cache()
    assert jax.config.jax_compilation_cache_dir is None
    assert "other users can write to it" in caplog.text


def test_a_lowered_program_is_reused_only_while_it_is_the_same_and_sound(home, monkeypatch):
    process.turn_on_compilation_cache()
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


def test_a_reused_lowered_program_has_the_same_key_in_jaxs_cache(home):
    process.turn_on_compilation_cache()
    platform = jax.export.default_export_platform()

    def lowered():
        run = jax.jit(lambda *both: disk_cache.lowered_once(lambda x, _: -x, platform, *both))
        return run.lower(np.ones(2), np.ones(3)).as_text()

    assert lowered() == lowered()


def test_a_lowered_program_returns_a_float8_cache(home):
    process.turn_on_compilation_cache()
    pages, platform = Float8Pages(np.ones(2), np.zeros(1)), jax.export.default_export_platform()
    [result] = jax.jit(lambda x: disk_cache.lowered_once(lambda x: [x], platform, x))(pages)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(result)) == Float8Pages([1, 1], [0])
    assert isinstance(result, Float8Pages)
    assert len(list((home / "jetjax" / "lowered").iterdir())) == 1


def test_the_oldest_lowered_programs_go_when_the_folder_is_full(home, monkeypatch):
    process.turn_on_compilation_cache()
    folder, platform = home / "jetjax" / "lowered", jax.export.default_export_platform()

    def lower(length):
        jax.jit(lambda x: disk_cache.lowered_once(jnp.sin, platform, x)).trace(np.ones(length))
        return set(folder.iterdir())

    [first] = lower(1)
    os.utime(first, (0, 0))
    monkeypatch.setattr(disk_cache, "_MOST_LOWERED_BYTES", 2.5 * first.stat().st_size)
    two, later = lower(2), lower(3)
    assert len(two) == len(later) == 2
    assert two - later == {first}


@pytest.mark.slow
def test_only_the_newest_samplers_keep_their_programs(sdar, monkeypatch):
    fewer = functools.lru_cache(maxsize=2)(program._jit_for_sampler.__wrapped__)
    monkeypatch.setattr(program, "_jit_for_sampler", fewer)
    client = jax.extend.backend.get_backend()

    def programs_after(threshold):
        engine.generate([ids(9)], config(sampler=lambda block: block.confidence > threshold))
        gc.collect()
        return len(client.live_executables())

    with small_engine(sdar) as engine:
        counts = [programs_after(tenths / 10) for tenths in range(1, 5)]
    assert counts[3] <= counts[1]


@pytest.mark.slow
def test_release_frees_jetjaxs_programs_and_not_the_users():
    code = """
import gc, jax, jax.extend, jetjax
from jetjax.runtime.compilations import watch_compilations
params, own = jetjax.load("demo"), jax.jit(lambda x: x + 1)
own(1)
jetjax.generate(params, ["a"], jetjax.GenerationConfig(max_tokens=4))
jetjax.logits(params, [[1, 2]])
jetjax.release()
gc.collect()
with watch_compilations() as again:
    own(1)
programs = jax.extend.backend.get_backend().live_executables()
print(again.count, *(each.hlo_modules()[0].name for each in programs))"""
    count, *names = output_of_python("-c", code).split()
    assert count == "0"
    assert "jit__lambda" in names
    assert not {"jit_forward", "jit_draw", "jit_advance", "jit__logits"} & set(names)


@pytest.mark.slow
def test_dreams_lengths_share_a_program_and_give_what_they_give_unpadded(monkeypatch):
    dream, lengths = golden_model("dream"), range(9, 17)
    configs = [
        config(max_tokens=n, denoising_steps=3, sampler=name)
        for n in lengths
        for name in ("origin", "least_entropy")
    ]
    calls = record_programs(monkeypatch)
    with small_engine(dream) as engine:
        padded = engine.generate([ids(5)] * len(configs), configs)
        assert len({call.args[-1] for call in calls if call.name == "advance"}) == 2
        monkeypatch.setattr("jetjax.engine.intake.ignores_padding", lambda _: False)
        exact = engine.generate([ids(5)] * 2, configs[:2])
    assert_same(padded[:2], exact)
    assert [len(each.token_ids) for each in padded] == [each.max_tokens for each in configs]


def test_the_log_says_when_a_call_waits_for_the_model_to_compile(caplog):
    params = jetjax.init(GPU_MODEL | {"num_hidden_layers": 1}, dtype="float32")
    with small_engine(params) as engine, caplog.at_level(logging.INFO, "jetjax.compile"):
        engine.generate([[1, 2]], config(max_tokens=2))
        assert re.fullmatch(r"compiling the model for \d+ tokens a pass", caplog.messages[0])
        caplog.clear()
        engine.generate([[1, 2]], config(max_tokens=2))
        assert not caplog.messages


def test_threads_take_short_turns_only_while_a_program_is_lowered_in_the_background():
    usual, seen = sys.getswitchinterval(), []

    @jax.jit
    def traced():
        seen.append(sys.getswitchinterval())

    compiler = background.BackgroundCompiler(jax.devices()[0])
    compiler.compile(background.Job("own", 1), lambda: [background.start_compiling(traced.lower())])
    background.wait_until_quiet()
    assert seen[0] < usual == sys.getswitchinterval()


def test_each_distinct_kernel_is_compiled_as_a_program_of_its_own(monkeypatch):
    def three_calls(wide, narrow):
        return [quantize_rows(rows, backend="mosaic") for rows in (wide, 2 * wide, narrow)]

    shapes = (jax.ShapeDtypeStruct((4, width), "bfloat16") for width in (512, 256))
    export = jax.export.export(
        jax.jit(three_calls), platforms=["cuda"], disabled_checks=disk_cache._KERNEL_CALLS
    )
    exported, started = export(*shapes), []
    monkeypatch.setattr(background, "start_compiling", started.append)
    kernels.compile_side_by_side(exported)

    attributes = functools.partial(re.findall, r"mhlo\.backend_config = \{(.*?)metadata = ")
    wanted = attributes(exported.mlir_module())
    assert len(wanted) == 2
    assert sorted(attributes(each.as_text()) for each in started) == sorted([[a] for a in wanted])


def test_a_program_that_another_thread_compiles_shares_its_mlir_context_with_no_later_one():
    contexts = []
    for power in range(2, 5):
        lowered = jax.jit(lambda x, power=power: x**power).lower(1.0)
        contexts.append(lowered.compiler_ir().context)
        assert background.start_compiling(lowered).result()(2.0) == 2**power
    assert len(set(map(id, contexts))) == 3
