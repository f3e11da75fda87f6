"""Turns a causal chat model into a block-diffusion model, as a LoRA adapter.

The model first answers the prompts greedily. The adapter then learns to match the causal model's
probabilities on those answers, in blocks of 4 to 32, under block-causal attention and with no
shift, as SDAR has it. Each line of the data is {"prompt": ...}, with a text or a list of messages.
"""

import argparse

import common
import finetune
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

import jetjax

BLOCK_LENGTHS = (4, 4, 8, 8, 16, 32)  # Short blocks teach more, so they come up more often.
DEFAULT_BLOCK_LENGTH = 8  # What the adapter decodes with, unless a request sets another.
PROMPTS_PER_FILE = 16_384
SPARE_TOKENS = 16  # Of a row. Tokenised again, an answer can be a little longer.
TEACHER_TEMPERATURE = 0.5  # Sharper probabilities make the adapter reveal more tokens in a step.
DECAY, LEAST_WEIGHT = 0.6, 0.03  # A mask's weight falls with each mask before it in its block.


def own_answers(
    teacher: jetjax.Params, prompts: list[common.Chat], args: argparse.Namespace
) -> list[common.Chat]:
    """Each prompt with the causal model's answer, which is cut off if it would overflow a row.

    The answers are kept in the run's folder, so a stopped run does not write them again.
    """
    cfg = jetjax.GenerationConfig(max_tokens=None, temperature=0)
    limits = jetjax.EngineConfig(max_length=args.length - SPARE_TOKENS, max_sequences=args.at_once)
    chats = []
    for start in range(0, len(prompts), PROMPTS_PER_FILE):
        path = args.out / "answers" / f"{start:09}.jsonl"
        if not path.exists():
            some = prompts[start : start + PROMPTS_PER_FILE]
            print(f"Answering prompts {start + 1:,} to {start + len(some):,} of {len(prompts):,}")
            answers = jetjax.generate(teacher, some, cfg, engine_config=limits)
            pairs = zip(some, answers, strict=True)
            common.write_jsonl(path, [{"messages": [*ask, own.message]} for ask, own in pairs])
        chats += [record["messages"] for record in common.read_jsonl(path)]
    jetjax.release()  # Training needs the memory of the engine's cache.
    return chats


def distillation_loss(
    tuned: jetjax.Params,
    base: jetjax.Params,
    batch: jetjax.ChatBatch,
    block_length: Int[Array, "batch"],
    key: PRNGKeyArray,
) -> Float[Array, ""]:
    """The cross-entropy against the causal model, mostly at the masks that a sampler fills next."""
    masked, masks_before = decoding_state(jnp.asarray(batch.answer_mask), block_length, key)
    losses = jetjax.diffusion_loss(
        tuned,
        key=None,
        block_length=block_length,
        masked=masked,
        targets=teacher_probabilities(base, batch),
        reduce=False,
        **batch._asdict(),
    )
    weights = masked * jnp.maximum(DECAY**masks_before, LEAST_WEIGHT)
    return (losses * weights).sum() / jnp.maximum(weights.sum(), 1)


def decoding_state(
    answer: Bool[Array, "batch length"], block_length: Int[Array, "batch"], key: PRNGKeyArray
) -> tuple[Bool[Array, "batch length"], Int[Array, "batch length"]]:
    """Masks as decoding leaves them, and the number of masks before each one in its block.

    A block is filled up to a random place, and here and there beyond it. Packed examples start on
    block boundaries, so the blocks can be counted from the start of the row.
    """
    place_key, rate_key, beyond_key = jax.random.split(key, 3)
    index = jnp.arange(answer.shape[1])[None]
    offset = index % block_length[:, None]

    def at_block_start(values: Array) -> Array:
        return jnp.take_along_axis(values, index - offset, axis=1)

    filled = jax.random.randint(place_key, answer.shape, 0, block_length[:, None])
    rate = jax.random.uniform(rate_key, answer.shape) ** 8
    known_beyond = jax.random.bernoulli(beyond_key, at_block_start(rate))
    first_mask = at_block_start(filled)
    masked = answer & ((offset == first_mask) | (offset > first_mask) & ~known_beyond)
    before = masked.cumsum(axis=1) - masked
    return masked, before - at_block_start(before)


def teacher_probabilities(
    base: jetjax.Params, batch: jetjax.ChatBatch
) -> Float[Array, "batch length vocab"]:
    """What the base model, under its own causal attention, predicts for each position.

    End tokens fill an answer's last block. They are certain if the model ended the answer itself.
    If the answer was cut off, their probabilities are all 0, so they teach nothing.
    """
    tokens, segments = jnp.asarray(batch.token_ids), jnp.asarray(batch.segment_ids)
    visible = jnp.tril(segments[:, :, None] == segments[:, None])
    logits = jetjax.forward(base, tokens, mask=visible, positions=visible.sum(axis=2) - 1).logits
    logits = jnp.roll(logits, 1, axis=1)
    is_end = batch.answer_mask & jnp.isin(tokens, jnp.array(base.config.stop_token_ids))
    chose_end = is_end & ~jnp.roll(is_end, 1, axis=1) & (logits.argmax(axis=2) == tokens)
    has_ended = (visible & chose_end[:, None]).any(axis=2)
    ends = jax.nn.one_hot(jnp.where(has_ended, tokens, -1), logits.shape[2])
    predicted = jax.nn.softmax(logits / TEACHER_TEMPERATURE)
    return jnp.where(is_end[..., None], ends, predicted).astype(base.dtype)


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--length", type=common.positive, default=320, help="tokens in a row")
    parser.add_argument("--at-once", type=common.positive, help="answers generated side by side")
    parser.add_argument("--base", help="the model's hub id, for the adapter to name as its base")
    parser.set_defaults(steps=900, batch=40, learning_rate=2e-3, rank=40, held_out=200, every=500)
    args = parser.parse_args()
    if args.length % max(BLOCK_LENGTHS):
        parser.error(f"--length must be a multiple of {max(BLOCK_LENGTHS)}")
    records = common.read_jsonl(args.data, "prompt")
    common.hold_out(records, args.held_out)  # This fails early if there are too few.
    common.open_run(args, records)

    teacher = jetjax.load(args.model)
    if not teacher.config.causal:
        raise SystemExit(f"{args.model} is a diffusion model already: use finetune.py")
    answered = own_answers(teacher, [common.as_chat(record["prompt"]) for record in records], args)
    vocab_size = teacher.config.vocab_size
    del teacher
    chats, held_out = common.hold_out(answered, args.held_out)

    changes = {"attention": "block_causal", "shifted": False, "block_length": DEFAULT_BLOCK_LENGTH}
    changes["default_sampler"] = "causal_waterfall"  # The adapter learns to write from the left.
    student = jetjax.load(args.model, add_mask_token=True, **changes)
    if student.config.vocab_size > vocab_size:  # The mask took a new row, and odd sizes are slow.
        padded = vocab_size // 64 * 64 + 64
        student = jetjax.load(args.model, add_mask_token=True, vocab_size=padded, **changes)
    adapter = finetune.train(student, chats, held_out, args, BLOCK_LENGTHS, distillation_loss)
    # In float16, SmolLM2-135M's adapter of rank 40 stays under 25 MB.
    common.export(jax.tree.map(lambda factor: factor.astype(np.float16), adapter), args, args.base)


if __name__ == "__main__":
    main()
