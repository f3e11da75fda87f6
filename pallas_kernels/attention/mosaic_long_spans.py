"""The attention kernel for prompts and whole canvases, where the matmuls are the work.

A bundle is up to three neighbouring tiles of one sequence. Each has a warpgroup, and a fourth
fetches the keys once for all of them. A program stays on its multiprocessor and takes one bundle
after another, so fetching runs ahead into the next. The fourth also dequantizes a float8 cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention import mosaic_float8
from pallas_kernels.attention.layout import Layout
from pallas_kernels.attention.mosaic_inputs import (
    Inputs,
    Tile,
    count_steps,
    longest_first,
    make_inputs,
    tile_fields,
)
from pallas_kernels.attention.mosaic_keys import Keys, Stages, buffer_types
from pallas_kernels.attention.mosaic_tile import (
    Fetched,
    TileWork,
    fill_ones,
    ones_type,
    spill_shape,
)
from pallas_kernels.attention.pages import Biases, Float8Pages, Pages
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import Index, Ref, div, operand, overlap_launch, rem

READERS = 3
# As many as shared memory holds: of the cache as it is, or in float8 and dequantized.
_STAGES, _FLOAT8_STAGES, _DEQUANTIZED_STAGES = 4, 3, 2
_REGISTERS, _FLOAT8_REGISTERS = (160, 32), (152, 56)  # A reader's thread's, and the fetcher's.


@functools.partial(jax.jit, static_argnums=4)  # So that each shape is lowered once.
def attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Pages,
    layout: Layout,
    biases: Biases | None,
    programs: int,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    (tokens, kv_heads, group, head_dim), dtype = queries.shape, queries.dtype
    bundles = _bundles(tile_fields(layout, group), len(layout.page_table))
    inputs = make_inputs(queries, pages, layout, biases, bundles)
    stages = Stages.for_cache(inputs, _STAGES)
    narrow: Any = None  # The stages of a float8 cache, from which `stages` are filled.
    if isinstance(pages, Float8Pages):
        arrived = plgpu.Barrier(num_barriers=_DEQUANTIZED_STAGES)
        stages = Stages(
            *buffer_types(inputs, mosaic_float8.DEQUANTIZED, _DEQUANTIZED_STAGES), arrived
        )
        narrow = Stages.for_cache(inputs, _FLOAT8_STAGES)
    out, _ = plgpu.kernel(
        functools.partial(_kernel, page_size=pages.shape[3], programs=programs),
        out_type=(
            jax.ShapeDtypeStruct((tokens * kv_heads, group, head_dim), dtype),
            jax.ShapeDtypeStruct(
                (programs, READERS, *spill_shape(TILE_ROWS, head_dim)), jnp.float32
            ),
        ),
        scratch_types={
            "queries": operand(stages.keys.dtype, READERS, TILE_ROWS, head_dim),
            "ones": ones_type(stages.keys.dtype),
            "stages": stages,
            "narrow": narrow,
            "results": plgpu.SMEM((READERS, TILE_ROWS, head_dim), dtype, transforms=()),
            "freed": plgpu.Barrier(num_arrivals=READERS, num_barriers=stages.keys.shape[0]),
        },
        grid=(programs,),
        grid_names=("program",),
        num_threads=READERS + 1,
        thread_name="warpgroup",
        kernel_name="attend_long_spans",
        # No reduction crosses warps, and shared memory has no room for their default scratch.
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(inputs)
    return out.reshape(queries.shape)


def _bundles(
    tiles: Int[Array, "tiles fields"], sequences: int
) -> Int[Array, "bundles members fields"]:
    """Groups `tiles`, which are in order of sequence, into bundles. Missing members are zeros."""
    sequence, index = Tile(*tiles.T).sequence, jnp.arange(len(tiles))
    leads = (index - jnp.searchsorted(sequence, sequence, method="compare_all")) % READERS == 0
    members = tiles.at[index[:, None] + jnp.arange(READERS)[None]].get(mode="fill", fill_value=-1)
    belongs = leads[:, None, None] & (members[..., :1] == sequence[:, None, None])
    most = (len(tiles) + (READERS - 1) * sequences) // READERS
    return longest_first(jnp.where(belongs, members, 0))[:most]


def _kernel(
    inputs: Inputs,
    out_ref: Ref,
    spill_ref: Ref,
    *,
    queries: Ref,
    ones: Ref,
    stages: Stages,
    narrow: Stages | None,
    results: Ref,
    freed: Ref,
    page_size: int,
    programs: int,
) -> None:
    overlap_launch()
    member, count = lax.axis_index("warpgroup"), stages.keys.shape[0]
    registers = _REGISTERS if narrow is None else _FLOAT8_REGISTERS

    def free_stage(turn: Index) -> Index:
        pl.when(turn >= count)(lambda: plgpu.barrier_wait(freed.at[rem(turn, count)]))
        return rem(turn, count)

    def fetch(bundle: Index, head: Index, key_end: Index, done: Index) -> None:
        keys = Keys(inputs, stages, page_size, inputs.tile(bundle, 0).sequence, head)

        @pl.loop(jnp.int32(0), count_steps(key_end))
        def _(step: Index) -> None:
            found = keys.find(step)
            keys.fetch(free_stage(done + step), found)

    def fetch_and_dequantize(bundle: Index, head: Index, key_end: Index, done: Index) -> None:
        assert narrow is not None
        keys = Keys(inputs, narrow, page_size, inputs.tile(bundle, 0).sequence, head)
        keys.start(jnp.int32(0), end := count_steps(key_end))

        @pl.loop(jnp.int32(0), end)
        def _(step: Index) -> None:
            with keys.stage_of(step, end) as source:
                stage = free_stage(done + step)
                for plane, wide in enumerate((stages.keys, stages.values)):
                    mosaic_float8.to_shared(keys, source, plane)(wide.at[stage])
                plgpu.barrier_arrive(stages.arrived.at[stage])

    def read(bundle: Index, head: Index, key_end: Index, done: Index) -> None:
        @contextlib.contextmanager
        def fetched(step: Index) -> Iterator[Fetched]:
            stage = rem(done + step, count)
            plgpu.barrier_wait(stages.arrived.at[stage])
            yield stages.keys.at[stage], lambda: stages.values.at[stage]
            plgpu.barrier_arrive(freed.at[stage])

        tile, bounds = inputs.tile(bundle, member), inputs.bounds.at[bundle, member]
        group, steps = out_ref.shape[1], (jnp.int32(0), count_steps(tile.key_end))
        work = TileWork(inputs, tile, bounds, head, group, queries.at[member], ones)

        def finish(out: Float[Array, "rows head_dim"]) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The previous tile's result.
            results[member] = out.astype(results.dtype)
            work.send(results.at[member], out_ref)

        @pl.when(tile.num_tokens > 0)
        def serve_tile() -> None:
            work.load_queries()
            own_spill = spill_ref.at[lax.axis_index("program"), member]
            work.over_segments(functools.partial(work.attend, fetched), steps, finish, own_spill)

        @pl.loop(steps[1], count_steps(key_end))
        def free_what_only_others_read(step: Index) -> None:
            with fetched(step):
                pass

    @pl.when(member == READERS)
    def fetcher() -> None:
        plgpu.set_max_registers(registers[1], action="decrease")
        done = _each_bundle(inputs, programs, fetch if narrow is None else fetch_and_dequantize)

        @pl.loop(jnp.maximum(done - count, 0), done)
        def _(step: Index) -> None:  # Every arrival must be waited for.
            plgpu.barrier_wait(freed.at[rem(step, count)])

    @pl.when(member < READERS)
    def reader() -> None:
        plgpu.set_max_registers(registers[0], action="increase")
        fill_ones(ones)  # All readers write the same values.
        _each_bundle(inputs, programs, read)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _each_bundle(
    inputs: Inputs, programs: int, serve: Callable[[Index, Index, Index, Index], None]
) -> Index:
    """Calls `serve` with a bundle, a KV head, its last key's end and the steps before it.

    Returns all of this program's steps. Every other turn deals in reverse, which evens them out.
    """
    kv_heads, program = inputs.rows.shape[0], lax.axis_index("program")
    total = inputs.tiles.shape[0] * kv_heads

    def place(turn: Index) -> Index:
        return turn * programs + jnp.where(rem(turn, 2) == 0, program, programs - 1 - program)

    def take(turn: Index, done: Index) -> Index:
        bundle, head = div(place(turn), kv_heads), rem(place(turn), kv_heads)
        ends = (inputs.tile(bundle, member).key_end for member in range(READERS))
        key_end = functools.reduce(jnp.maximum, ends)
        serve(bundle, head, key_end, done)
        return done + count_steps(key_end)

    full_turns = jnp.int32(total // programs)
    turns = full_turns + (place(full_turns) < total).astype(jnp.int32)
    return lax.fori_loop(jnp.int32(0), turns, take, jnp.int32(0))
