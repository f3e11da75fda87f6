"""The attention kernel for prompts and whole canvases, where the matmuls are the work.

A bundle is up to three neighbouring tiles of one sequence. Each has a warpgroup, and a fourth
fetches the keys once for all of them. A program stays on its multiprocessor and takes one bundle
after another, so fetching runs ahead into the next.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.layout import Layout
from pallas_kernels.attention.mosaic_inputs import (
    Inputs,
    Stages,
    Tile,
    count_steps,
    find_pieces,
    longest_first,
    make_inputs,
    tile_fields,
)
from pallas_kernels.attention.mosaic_tile import TileWork
from pallas_kernels.backends import TILE_ROWS
from pallas_kernels.mosaic_parts import Index, Ref, div, operand, rem

READERS = 3
_STAGES = 4  # As many as shared memory holds.


@functools.partial(jax.jit, static_argnums=3)  # So that each shape is lowered once.
def attend(
    queries: Float[Array, "tokens kv_heads group head_dim"],
    pages: Float[Array, "pages kv_heads 2 page_size head_dim"],
    layout: Layout,
    programs: int,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    (tokens, kv_heads, group, head_dim), dtype = queries.shape, queries.dtype
    bundles = _bundles(tile_fields(layout, group), len(layout.page_table))
    inputs = make_inputs(queries, pages, layout, bundles)
    return plgpu.kernel(
        functools.partial(_kernel, page_size=pages.shape[3], programs=programs),
        out_type=jax.ShapeDtypeStruct((tokens * kv_heads, group, head_dim), dtype),
        scratch_types={
            "queries": operand(dtype, READERS, TILE_ROWS, head_dim),
            "stages": Stages.types(inputs, _STAGES),
            "results": plgpu.SMEM((READERS, TILE_ROWS, head_dim), dtype, transforms=()),
            "freed": plgpu.Barrier(num_arrivals=READERS, num_barriers=_STAGES),
        },
        grid=(programs,),
        grid_names=("program",),
        num_threads=READERS + 1,
        thread_name="warpgroup",
        kernel_name="attend_long_spans",
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(inputs).reshape(queries.shape)


def _bundles(tiles: Int[Array, "tiles 5"], sequences: int) -> Int[Array, "bundles members 5"]:
    """`tiles` are in order of sequence. Members that a bundle lacks are all zeros."""
    sequence, index = Tile(*tiles.T).sequence, jnp.arange(len(tiles))
    leads = (index - jnp.searchsorted(sequence, sequence, method="compare_all")) % READERS == 0
    members = tiles.at[index[:, None] + jnp.arange(READERS)[None]].get(mode="fill", fill_value=-1)
    belongs = leads[:, None, None] & (members[..., :1] == sequence[:, None, None])
    most = (len(tiles) + (READERS - 1) * sequences) // READERS
    return longest_first(jnp.where(belongs, members, 0))[:most]


def _kernel(
    inputs: Inputs,
    out_ref: Ref,
    *,
    queries: Ref,
    stages: Stages,
    results: Ref,
    freed: Ref,
    page_size: int,
    programs: int,
) -> None:
    member = lax.axis_index("warpgroup")

    def fetch(bundle: Index, head: Index, key_end: Index, done: Index) -> None:
        sequence = inputs.tile(bundle, 0).sequence

        @pl.loop(jnp.int32(0), count_steps(key_end))
        def _(step: Index) -> None:
            stage = rem(done + step, _STAGES)
            found = find_pieces(inputs, page_size, sequence, head, step)
            pl.when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(freed.at[stage]))
            stages.fetch(stage, inputs, found)

    def read(bundle: Index, head: Index, key_end: Index, done: Index) -> None:
        @contextlib.contextmanager
        def fetched(step: Index) -> Iterator[tuple[Ref, Ref]]:
            stage = rem(done + step, _STAGES)
            plgpu.barrier_wait(stages.arrived.at[stage])
            yield stages.keys.at[stage], stages.values.at[stage]
            plgpu.barrier_arrive(freed.at[stage])

        tile, bounds = inputs.tile(bundle, member), inputs.bounds.at[bundle, member]
        group, steps = out_ref.shape[1], (jnp.int32(0), count_steps(tile.key_end))
        work = TileWork(inputs, tile, bounds, head, group, steps, fetched, queries.at[member])

        @pl.when(tile.num_tokens > 0)
        def serve_tile() -> None:
            work.load_queries()
            out, _ = work.attend()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile's result.
            results[member] = out.astype(results.dtype)
            work.send(results.at[member], out_ref)

        @pl.loop(steps[1], count_steps(key_end))
        def free_what_only_others_read(step: Index) -> None:
            with fetched(step):
                pass

    @pl.when(member == READERS)
    def fetcher() -> None:
        plgpu.set_max_registers(32, action="decrease")
        done = _each_bundle(inputs, programs, fetch)

        @pl.loop(jnp.maximum(done - _STAGES, 0), done)
        def _(step: Index) -> None:  # Every arrival must be waited for.
            plgpu.barrier_wait(freed.at[rem(step, _STAGES)])

    @pl.when(member < READERS)
    def reader() -> None:
        plgpu.set_max_registers(160, action="increase")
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
