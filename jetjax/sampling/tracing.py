"""Takes a sampler as it is at this moment: its code as a jaxpr, and its parameters as arrays.

The engine runs the jaxpr. So a later change to a global or a field cannot reach a request that is
under way, and samplers that trace alike share their programs.
"""

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jetjax import checks
from jetjax.errors import PromptError, RequestError
from jetjax.sampling import samplers
from jetjax.sampling.block import Block, Decision, Opaque, Sampler, ask, initial_state
from jetjax.sampling.jaxpr_key import has_callback, jaxpr_key
from jetjax.sampling.reveal import BlockState, Decide, make_block
from jetjax.sampling.samplers import BY_NAME
from pallas_kernels.remask import Samples

_LEAF_DTYPES = {"b": np.bool_, "i": np.int32, "u": np.uint32}  # Any other becomes float32.
_KEEPS_AN_ARRAY = (
    "it keeps an array from one call for the next, which jit does not allow. Return it as the "
    "state of a Decision"
)
_MOST_STEPS = 2**16  # The limit on `extra_steps`, and on a schedule of temperatures.
_LONGEST_CONTEXT = 2**16
_IGNORE_PADDING = (
    samplers.AntiSequential,
    samplers.CausalWaterfall,
    samplers.ConfidenceThreshold,
    samplers.EntropyBounded,
    samplers.LeastEntropy,
    samplers.LowConfidenceDynamic,
    samplers.LowConfidenceStatic,
    samplers.Origin,
    samplers.Random,
    samplers.Sequential,
    samplers.Top2Margin,
)


@dataclasses.dataclass(frozen=True)
class TracedSampler:
    """What a sampler computes from its parameters and a block."""

    key: tuple[Any, Any]  # The jaxpr's key, and the structure of the result.
    structure: Any = dataclasses.field(compare=False)  # The sampler without its parameters.
    jaxpr: Any = dataclasses.field(compare=False)
    constants: list[Any] = dataclasses.field(compare=False)
    decision: Decision = dataclasses.field(compare=False)  # The shapes of what it returns.
    width: int  # The block length. A shorter block is padded with filled positions.
    revises: bool
    reads_logits: bool
    reads_current_probability: bool
    invents_tokens: bool  # Whether it may choose a token other than the sampled or the top one.
    context_length: int = 0
    conditions: bool = False  # Whether the model reads each step's probabilities in the next.

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    @property
    def chooses_tokens(self) -> bool:
        return self.decision.tokens is not None

    @property
    def needs_logits(self) -> bool:
        """A sampler that invents tokens needs logits too, for those tokens' log-probabilities."""
        return self.reads_logits or self.invents_tokens

    @property
    def has_callback(self) -> bool:
        return has_callback(self.key[0])

    @property
    def keeps_state(self) -> bool:
        return bool(jax.tree.leaves(self.decision.state))

    @property
    def keeps_records(self) -> bool:
        return self.decision.record is not None

    @functools.cached_property
    def state_bytes(self) -> int:
        """The size of one sample's state."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.decision.state))

    @property
    def samples_filled(self) -> bool:
        """Whether filled positions are sampled too. A block can then go on with no mask left."""
        return self.revises or self.decision.done is not None or self.conditions

    def bind(self, parameters: tuple[Array, ...]) -> Decide:
        if jax.config.jax_disable_jit:  # The user's own code runs, with its prints and breakpoints.
            return functools.partial(_decide, self.structure, parameters)

        def decide(block: Block, first: Bool[Array, ""]) -> Decision:
            inputs = jax.tree.leaves((parameters, block, first))
            outputs = jax.core.eval_jaxpr(self.jaxpr, self.constants, *inputs)
            return jax.tree.unflatten(jax.tree.structure(self.decision), outputs)

        return decide


class SplitSampler(NamedTuple):
    """A sampler's traced code, which is compiled, and its parameters, which are not."""

    traced: TracedSampler
    parameters: tuple[Any, ...]  # The last one holds the stop tokens.
    extra_steps: int

    @property
    def needs_logits(self) -> bool:
        return self.traced.needs_logits


def split_sampler(
    sampler: Sampler | str,
    block_length: int,
    vocab_size: int,
    stop_ids: Collection[int] = (),
    conditions: bool = False,
) -> SplitSampler:
    """Traces a sampler, so a broken sampler also fails here, before it can stop a shared batch."""
    sampler = BY_NAME[sampler] if isinstance(sampler, str) else sampler
    parameters, structure = jax.tree.flatten(_with_floats(sampler))
    if not all(
        isinstance(leaf, int | float | np.generic | np.ndarray | Array) for leaf in parameters
    ):
        parameters, structure = jax.tree.flatten(Opaque.of(sampler))
    stops = np.full(_padded(len(stop_ids) + 1), -1)
    stops[: len(stop_ids)] = sorted(stop_ids)
    arrays = [np.asarray(leaf) for leaf in (*parameters, stops)]
    arrays = [a.astype(_LEAF_DTYPES.get(a.dtype.kind, np.float32), order="C") for a in arrays]
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    revises = checks.flag("a sampler's revises", getattr(sampler, "revises", False))
    context_length = checks.whole_number(
        "a sampler's context_length", getattr(sampler, "context_length", 0), 0, _LONGEST_CONTEXT
    )
    trace = _trace_once if _is_built_in(structure) else _trace
    traced = trace(structure, shapes, revises, block_length, vocab_size, context_length)
    traced = dataclasses.replace(traced, conditions=True) if conditions else traced
    return SplitSampler(traced, tuple(arrays), _extra_steps(sampler))


def ignores_padding(sampler: Sampler | str) -> bool:
    """Whether a sampler is known to choose alike if filled positions are appended to a block."""
    return type(BY_NAME[sampler] if isinstance(sampler, str) else sampler) in _IGNORE_PADDING


def logit_temperatures(sampler: Any, num_steps: int) -> Float[np.ndarray, "steps"] | None:
    """The sampler's `logit_temperature` at each step that a block can take, if it has one."""
    if (schedule := getattr(sampler, "logit_temperature", None)) is None:
        return None
    checks.whole_number("with a logit_temperature, denoising_steps", num_steps, 1, _MOST_STEPS)
    count = num_steps + _extra_steps(sampler)
    steps = jnp.asarray(np.minimum(np.arange(_padded(count), dtype=np.int32), count - 1))
    try:
        table = np.asarray(jax.vmap(lambda step: schedule(step, num_steps))(steps), np.float32)
        if table.ndim != 1 or not (np.isfinite(table) & (table > 0)).all():
            raise ValueError("logit_temperature must give one finite number above 0 at each step")
    except Exception as error:
        raise unusable_sampler(error) from error
    return table[:count]


def unusable_sampler(error: Any, prompt_index: int | None = None) -> ValueError:
    """Explains a sampler's error in up to three lines. JAX's own message runs to twenty."""
    message = str(error).partition("\n")[0]
    if isinstance(error, jax.errors.UnexpectedTracerError):
        message = _KEEPS_AN_ARRAY
    lines = [f"{type(error).__name__}: {message}"]
    own = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "jetjax", "numpy")
    ]
    for place in traceback.StackSummary.extract(iter(own[-1:])):
        lines.append(f"In {place.name}, line {place.lineno}: {place.line}")
    if isinstance(error, AttributeError) and isinstance(error.obj, Block):
        lines.append(f"A block has {', '.join(field.name for field in dataclasses.fields(Block))}.")
    elif "None" in message and ".context" in lines[-1]:
        lines.append("block.context is None unless the sampler has a context_length.")
    elif "Tracer" in f"{type(error).__name__}{message}":
        lines.append("It runs under jit: use jnp for NumPy, jnp.where for if, highest for a slice.")
    text = "the sampler cannot be used: " + "\n".join(lines)
    explained: ValueError = RequestError(text, param="sampler")
    if prompt_index is not None:
        explained = PromptError.for_prompt(prompt_index, text)
    explained.__cause__ = error
    return explained


def _padded(length: int) -> int:
    """Rounds a length up to a power of two, since JAX compiles for each shape."""
    return max(1 << (length - 1).bit_length(), 8)


def _with_floats(sampler: Any) -> Any:
    """A built-in sampler, with a float in each field that takes one.

    A threshold of 1 would otherwise be traced as an integer, and compile apart from one of 0.9.
    """
    if not dataclasses.is_dataclass(sampler) or not _is_ours(type(sampler)):
        return sampler
    changes: dict[str, Any] = {}
    for field in dataclasses.fields(sampler):
        value = getattr(sampler, field.name)
        if field.type is float and isinstance(value, int | np.integer | np.ndarray | Array):
            changes[field.name] = np.asarray(value, np.float32)
        elif field.name == "sampler":
            changes[field.name] = _with_floats(value)
    return dataclasses.replace(sampler, **changes) if changes else sampler  # type: ignore[type-var]


def _is_ours(kind: type) -> bool:
    return kind is not Opaque and kind.__module__.startswith("jetjax.")


def _extra_steps(sampler: Any) -> int:
    count = getattr(sampler, "extra_steps", 0)
    return checks.whole_number("a sampler's extra_steps", count, 0, _MOST_STEPS)


def _is_built_in(structure: Any) -> bool:
    """Whether a sampler is made of jetjax's own classes alone.

    Such a sampler has no globals or fields that could change, so one trace serves all calls.
    """
    if (node := structure.node_data()) is None:
        return True
    return _is_ours(node[0]) and all(map(_is_built_in, structure.children()))


def _decide(structure: Any, parameters: Any, block: Any, first: Bool[Array, ""]) -> Decision:
    sampler, block = structure.unflatten(parameters[:-1]), block.replace(stop_ids=parameters[-1])
    fresh = initial_state(sampler, block.replace(state=None))
    if block.state is not None:
        fresh = jax.tree.map(functools.partial(jnp.where, first), fresh, block.state)
    return ask(sampler, block.replace(state=fresh))


def _trace(
    structure: Any,
    parameters: Any,
    revises: bool,
    block_length: int,
    vocab_size: int,
    context_length: int,
) -> TracedSampler:
    block, first = (
        _block_shapes(block_length, vocab_size, context_length),
        jax.ShapeDtypeStruct((), bool),
    )
    try:
        # The first trace finds the state's shapes. It also makes a sampler that keeps an array
        # fail in the second. JAX would reuse a trace of the same function, so each gets its own.
        shapes = jax.eval_shape(functools.partial(_decide, structure), parameters, block, first)
        inputs = (parameters, block.replace(state=shapes.state), first)
        trace = jax.make_jaxpr(functools.partial(_decide, structure), return_shape=True)
        traced, decision = trace(*inputs)
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise TypeError(_KEEPS_AN_ARRAY)
    except Exception as error:
        raise unusable_sampler(error) from error
    jaxpr, constants = traced.jaxpr, [jnp.array(constant) for constant in traced.consts]
    variables = jax.tree.unflatten(jax.tree.structure(inputs), jaxpr.invars)[1]
    read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    read |= set(map(id, jaxpr.outvars))
    reads = (id(variables.logits) in read, id(variables.current_probability) in read)
    chosen = jax.tree.unflatten(jax.tree.structure(decision), jaxpr.outvars).tokens
    known = _selections(jaxpr, {id(variables.tokens), id(variables.top_token)})
    traits = (revises, *reads, chosen is not None and id(chosen) not in known, context_length)
    key = (jaxpr_key(traced), jax.tree.structure(decision))
    return TracedSampler(key, structure, jaxpr, constants, decision, block_length, *traits)


def _selections(jaxpr: Any, known: set[int]) -> set[int]:
    """Adds to the ids of `known` variables all that `where` makes of those, entry by entry."""
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, [id(atom) in known for atom in equation.invars]
        if name == "select_n" and all(inputs[1:]):
            known.add(id(equation.outvars[0]))
        elif name == "jit" and any(inputs):
            inner = equation.params["jaxpr"]
            own = _selections(inner, set(map(id, itertools.compress(inner.invars, inputs))))
            results = (id(atom) in own for atom in inner.outvars)
            known.update(map(id, itertools.compress(equation.outvars, results)))
    return known


_trace_once = functools.lru_cache(maxsize=256)(_trace)


@functools.lru_cache(maxsize=256)
def _block_shapes(block_length: int, vocab_size: int, context_length: int) -> Any:
    def blank() -> Block:
        positions, scalar, flag = jnp.zeros(block_length, jnp.int32), jnp.int32(1), jnp.bool(False)
        rest = [*[scalar] * 7, jnp.zeros(2, "uint32"), jnp.float32(1), flag, flag, flag]
        state = BlockState(positions, positions, positions > 0, *rest)
        if context_length:
            state = state._replace(context=jnp.zeros(context_length, jnp.int32))
        dtypes = ("int32" if name.endswith("token") else "float32" for name in Samples._fields)
        samples = Samples(*(jnp.zeros(1, dtype) for dtype in dtypes))
        return make_block(state, samples, jnp.zeros((block_length, vocab_size)), jnp.zeros(1))

    return jax.eval_shape(blank)
