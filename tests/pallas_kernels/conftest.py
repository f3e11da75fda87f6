"""The `backend` fixture: every kernel test runs on each backend, interpreted and for real."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic_registers, triton_launch
from pallas_kernels.attention import mosaic_tile
from pallas_kernels.matmul import mosaic_blocks, mosaic_packed, mosaic_product
from tests.conftest import ON_GPU
from tests.helpers import require_backend


class HostTensor:
    """The little of a torch tensor that Triton's interpreter asks of its arguments."""

    def __init__(self, array):
        self.array, self.dtype = array, array.dtype

    def data_ptr(self):
        return self.array.ctypes.data

    def _same(self, *_, **__):
        return self

    untyped_storage = cpu = new_empty = set_ = copy_ = storage_offset = size = stride = _same


def interpret_triton(
    kernel, *arrays, out, grid, in_place=(), num_warps=None, num_stages=None, **constants
):
    def run(arrays, in_place):
        arrays, in_place = jax.tree.map(lambda a: np.array(a, order="C"), (arrays, in_place))
        # Integers have no NaN to mark what a kernel leaves unwritten.
        unwritten = lambda a: np.full(a.shape, 0x7F if a.dtype == "uint8" else np.nan, a.dtype)  # noqa: E731
        results = jax.tree.map(unwritten, out)
        tensors = jax.tree.map(HostTensor, [*arrays, *in_place, *jax.tree.leaves(results)])
        with np.errstate(all="ignore"):
            kernel[grid](*tensors, **constants)
        return results, in_place

    both = jax.pure_callback(run, (out, jax.eval_shape(lambda: in_place)), arrays, in_place)
    return both if in_place else both[0]


def add_product(total, left, right):
    """Mosaic's interpreter takes no operand of wgmma in registers.

    This adds one product after another. A CPU's matmul would pick its order by the shapes.
    """
    left, right = left[...].astype(jnp.float32), right[...].astype(jnp.float32)
    return total + in_order(left, right)


class PackedThroughShared(mosaic_packed.PackedProduct):
    """Passes the unpacked weights to the interpreter's wgmma through a spare buffer."""

    Buffers = collections.namedtuple("Buffers", [*mosaic_product.Buffers._fields, "spare"])

    @classmethod
    def buffer_types(cls, operands, tiling, parts, dtype):
        shape = (tiling.warpgroups, 64, mosaic_packed._run_length(tiling, parts))
        spare = plgpu.SMEM(shape, operands.rows.dtype)
        return cls.Buffers(*super().buffer_types(operands, tiling, parts, dtype), spare)

    def _add_product(self, accumulator, left, right):
        spare = self.buffers.spare.at[self.group]
        spare[...] = left
        plgpu.commit_smem()
        plgpu.wgmma(accumulator, spare, right)
        plgpu.wgmma_wait(0)


def unpack(values, scales, zeros):
    nibbles = jax.lax.bitcast_convert_type(values, jnp.int4 if zeros else jnp.float4_e2m1fn)
    levels = nibbles.astype(jnp.float32).reshape(len(values), len(scales), -1)
    if zeros:
        levels -= jnp.stack(zeros, axis=1)[..., None]
    weights = levels * jnp.stack(scales, axis=1)[..., None].astype(jnp.float32)
    return weights.astype(scales[0].dtype).reshape(len(values), -1)


@jax.jit
def in_order(left, right):
    add = lambda total, pair: (total + jnp.outer(*pair), None)  # noqa: E731
    return jax.lax.scan(add, jnp.zeros((len(left), right.shape[1])), (left.T, right))[0]


@pytest.fixture
def as_on_ampere(monkeypatch):
    """Triton's matmul converts float8 itself, as it must on a card without that arithmetic."""
    monkeypatch.setattr(triton_launch, "multiplies_float8", lambda: False)


@pytest.fixture(
    params=[
        "xla",
        "mosaic-interpreted",
        "triton-interpreted",
        pytest.param("mosaic", marks=pytest.mark.gpu),
        pytest.param("triton", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    name, _, interpreted = request.param.partition("-")
    if not interpreted:
        require_backend(name)
        yield name
    elif ON_GPU:
        pytest.skip("the interpreters run where there is no GPU")
    elif name == "mosaic":
        monkeypatch.setattr(
            mosaic_tile, "add_products", lambda *terms: [add_product(*t) for t in terms]
        )
        monkeypatch.setattr(mosaic_tile, "product", functools.partial(add_product, 0))
        monkeypatch.setattr(mosaic_registers, "any_above", lambda array, most: (array > most).any())
        monkeypatch.setattr(mosaic_registers, "reorder", lambda array, order, *_: order(array))
        monkeypatch.setattr(mosaic_registers, "unpack", unpack)
        monkeypatch.setattr(mosaic_blocks, "PackedProduct", PackedThroughShared)
        for name_of_signal in ("griddepcontrol_launch_dependents", "griddepcontrol_wait"):
            monkeypatch.setattr(plgpu, name_of_signal, lambda: None)  # Kernels run one at a time.
        with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
            yield name
    else:
        pytest.importorskip("triton")
        monkeypatch.setattr(triton_launch, "launch", interpret_triton)
        yield name
