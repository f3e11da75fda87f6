"""Fine-tunes a diffusion model with a LoRA. Each line of the data is {"messages": [...]}."""

import argparse
import math
from collections.abc import Callable, Sequence

import common
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from tqdm import tqdm

import jetjax
from jetjax import lora

type State = tuple[lora.Adapter, optax.OptState]


def family_loss(
    tuned: jetjax.Params,
    base: jetjax.Params,
    batch: jetjax.ChatBatch,
    block_length: Int[Array, "batch"],
    key: PRNGKeyArray,
) -> Float[Array, ""]:
    """The loss that the model's family was trained with. Another may also use the `base` model."""
    return jetjax.diffusion_loss(tuned, key=key, block_length=block_length, **batch._asdict())


def train(
    params: jetjax.Params,
    chats: list[common.Chat],
    held_out_chats: list[common.Chat],
    args: argparse.Namespace,
    block_lengths: Sequence[int],
    objective: Callable[..., Float[Array, ""]] = family_loss,
) -> lora.Adapter:
    """Trains an adapter. Each row of each step takes one of `block_lengths` at random."""
    layout = {"length": args.length, "pack": True, "block_length": math.lcm(*block_lengths)}
    data = jetjax.chat_batch(params, tqdm(chats, "Tokenising"), **layout)
    held_out = jetjax.chat_batch(params, held_out_chats, **layout)
    print(f"{len(data.lengths):,} rows, with {data.answer_mask.sum():,} tokens of answers")

    mesh, optimiser = jetjax.make_mesh(data=args.mesh_data), common.make_optimiser(args)
    adapter = lora.init(params, args.rank, seed=args.seed)
    params, state = jetjax.shard((params, (adapter, optimiser.init(adapter))), mesh)

    @jax.jit
    def train_step(
        state: State, params: jetjax.Params, batch: jetjax.ChatBatch, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        block_key, mask_key = jax.random.split(key)
        sizes = jax.random.choice(block_key, jnp.array(block_lengths), batch.lengths.shape)

        def loss_of(adapter: lora.Adapter) -> Float[Array, ""]:
            return objective(lora.merge(params, adapter), params, batch, sizes, mask_key)

        adapter, optimiser_state = state
        loss, gradient = jax.value_and_grad(loss_of)(adapter)
        updates, optimiser_state = optimiser.update(gradient, optimiser_state)
        return jetjax.shard((optax.apply_updates(adapter, updates), optimiser_state), mesh), loss

    def report(step: int, adapter: lora.Adapter) -> None:
        tuned = lora.merge(params, adapter)
        for size in sorted(set(block_lengths)):
            loss = common.mean_loss(tuned, held_out, args.batch, size)
            tqdm.write(f"step {step}: held-out loss {loss:.4f} in blocks of {size}")

    manager, state, start = common.resume(args, state)
    report(start, state[0])
    with manager, tqdm(desc="Training", initial=start, total=args.steps) as bar:
        for step in range(start + 1, args.steps + 1):
            rows = common.rows_for(step - 1, len(data.lengths), args)
            batch = jetjax.ChatBatch(*(array[rows] for array in data))
            key = jax.random.fold_in(jax.random.key(args.seed), step)
            state, loss = train_step(state, params, batch, key)
            if not math.isfinite(loss):
                raise SystemExit(f"the loss is {loss} in step {step}: lower --learning-rate")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            if step % args.every == 0 or step == args.steps:
                manager.save(step, args=ocp.args.StandardSave(state))
                report(step, state[0])
    return state[0]


def main() -> None:
    parser = common.make_parser(__doc__)
    parser.add_argument("--length", type=common.positive, default=1024, help="tokens in a row")
    args = parser.parse_args()
    records = common.read_jsonl(args.data, "messages")
    chats, held_out = common.hold_out([record["messages"] for record in records], args.held_out)
    params = jetjax.load(args.model)
    common.open_run(args, records)
    block_length = params.config.block_length or 32  # Dream has none.
    common.export(train(params, chats, held_out, args, [block_length]), args)


if __name__ == "__main__":
    main()
