"""Compiles an engine's programs for a GPU that is not present, with XLA's real CUDA compiler."""

import re
import subprocess
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

import jetjax
from jetjax.engine import sizing
from jetjax.engine.model_runner import KVCache, ModelRunner
from jetjax.engine.step import sample, state
from jetjax.engine.step.state import LogitRows
from jetjax.model import sharding
from jetjax.model.quantization import formats_for, quantized_shapes
from jetjax.model.transformer import head_weight
from jetjax.model.vectors import join_vectors
from jetjax.model.weights import weight_names
from jetjax.runtime import memory
from pallas_kernels import triton_launch


class Card(NamedTuple):
    capability: int
    cores: int
    shared_kib: int  # That one program may use.
    memory_gib: int


CARDS = {
    "A100": Card(80, 108, 163, 80),
    "RTX 4090": Card(89, 128, 99, 24),
    "H100": Card(90, 132, 227, 80),
    "B200": Card(100, 148, 227, 179),
    "RTX 5090": Card(120, 170, 99, 32),
}


class TritonKernel(NamedTuple):
    name: str
    shared_bytes: int
    spilled_bytes: int  # In each thread.


def absent_devices(name, count):
    card = CARDS[name]
    major, minor = divmod(card.capability, 10)
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    fields = {
        "core_count": card.cores,
        "device_memory_size": card.memory_gib << 30,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": card.shared_kib << 10,
        "shared_memory_per_core": (card.shared_kib + 1) << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536 if card.shared_kib == 99 else 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # These four only guide XLA's fusions.
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "memory_bandwidth": 2 * 10**12,
        "l2_cache_size": 40 << 20,
    }
    info = " ".join(f"{key}: {value}" for key, value in fields.items())
    info += f" cuda_compute_capability {{ major: {major} minor: {minor} {features} }}"
    target = f'gpu_device_info {{ {info} }} platform_name: "CUDA" device_description_str: "{name}"'
    target += " runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    description = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    )
    return description.devices


def record_triton_kernels(monkeypatch, folder):
    """A list that gets each kernel that jax-triton compiles, with what the assembler says of it."""
    from jax_triton import triton_lib
    from triton.backends.nvidia.compiler import get_ptxas

    kernels, compile_kernel = [], triton_lib.compile_ttir_inplace

    def spy(module, backend, options, target):
        result = compile_kernel(module, backend, options, target)
        (source := folder / "kernel.ptx").write_text(result.binary)
        architecture = re.search(r"\.target (\w+)", result.binary)[1]
        command = [get_ptxas(target.arch).path, "-v", "-arch", architecture, source]
        report = subprocess.run(command, capture_output=True, text=True, check=True, cwd=folder)
        spilled = int(re.search(r"(\d+) bytes stack frame", report.stderr)[1])
        kernels.append(TritonKernel(result.name, result.shared_mem_bytes, spilled))
        return result

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", spy)
    monkeypatch.setattr(triton_lib.TritonFunction, "_kernel_cache", {})  # Each test sees its own.
    return kernels


def runner_on(monkeypatch, name, model, *, quantize=None, mesh=None, **limits):
    """A `ModelRunner` on the card, and its params. Shapes stand in for all of their arrays."""
    card, sizes = CARDS[name], {"data": 1, "expert": 1, "tensor": 1} | (mesh or {})
    devices = absent_devices(name, np.prod([*sizes.values()]))
    mesh = mesh and Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sharding, "default_device", lambda: devices[0])
    monkeypatch.setattr(triton_launch, "compute_capability", lambda _: card.capability)
    monkeypatch.setattr(memory, "free_bytes", lambda _: card.memory_gib << 29)
    monkeypatch.setattr(state, "put", shape_on)

    config = jetjax.ModelConfig.from_dict(model)
    placement = sharding.Placement.on(mesh, config)
    monkeypatch.setattr(sizing, "placement_of", lambda _: placement)
    weights = sharding.placed_shapes(config, np.dtype("bfloat16"), placement)
    params = jetjax.Params(
        quantized_shapes(weights, formats_for(config, quantize), placement), config
    )
    resolved = sizing.resolve(params, jetjax.EngineConfig(num_pages=1024, **limits), None)
    weights = params.weights
    if resolved.backends.norm == "mosaic":
        weights = jax.eval_shape(lambda w: join_vectors(w, config, placement.shards), weights)
    weights = jax.tree.map(
        lambda leaf, name: shape_on(leaf, placement.sharding(name)), weights, weight_names(weights)
    )
    with monkeypatch.context() as patch:
        patch.setattr("jetjax.model.placed.PlacedWeights.on_device", lambda _: None)
        patch.setattr(KVCache, "allocate", lambda _: None)
        runner = ModelRunner(params, resolved)
    runner.weights.on_device = lambda: weights
    pages = placement.sharding("cache")
    runner.cache.layers = jax.tree.map(lambda leaf: shape_on(leaf, pages), runner.cache._shapes)
    return runner, params


def shape_on(array, sharding):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def compile_call(runner, call):
    function, *arguments = runner._jitted(call)
    return function.lower(*arguments).compile()


def sampling_calls(runner, size):
    """The slow programs that sample `size` rows. Shapes stand in for their inputs."""
    state, backends, size = runner.state, runner.config.backends, size * runner.config.replicas

    def shape(name, dtype, *more):
        sharding = runner.config.placement.sharding(name)
        return jax.ShapeDtypeStruct((size, *more), dtype, sharding=sharding)

    logits = shape("logits", "float32", runner.model.vocab_size)
    rows = shape("rows", "int32", len(LogitRows._fields))
    scored = sample.ScoredRows._make([logits, rows, shape("rows", "float32")])
    weight, index = head_weight(runner.weights.on_device()), shape("rows", "int32")
    return [
        (
            sample.head,
            weight,
            state.hidden,
            state.rows,
            index,
            runner.model.logit_cap,
            backends.matmul,
        ),
        (sample.sample_tokens, state.samples, scored, state.allowed, backends.sampling),
    ]
