"""Measures this model's quality against its tokens a pass, on prompts that it was not trained on.

The judge is the causal model that it was made from. Each table is printed in Markdown.
"""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jetjax
from jetjax import samplers

HERE = Path(__file__).parent
GREEDY = jetjax.GenerationConfig(max_tokens=128, temperature=0, seed=0)
CURVES: dict[str, list[Any]] = {
    "ConfidenceThreshold": [*map(samplers.ConfidenceThreshold, (1.0, 0.9, 0.8, 0.7, 0.6, 0.5))],
    "CausalWaterfall": [*map(samplers.CausalWaterfall, (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4))],
    "EntropyBounded": [*map(samplers.EntropyBounded, (0.35, 1.0, 2.0, 3.0))],
}
ANSWER = {"type": "string", "maxLength": 200}
FORM = {
    "answer": ANSWER,
    "is_about_science": {"type": "boolean"},
    "level": {"enum": ["easy", "hard"]},
}

type Row = tuple[str, list[jetjax.Completion]]


@dataclasses.dataclass
class Trial:
    folder: Path
    model: jetjax.Params
    judge: jetjax.Params
    chats: list[Any]

    def run(self, chats: list[Any] | None = None, **settings: Any) -> list[jetjax.Completion]:
        cfg = dataclasses.replace(GREEDY, **settings)
        return jetjax.generate(self.model, chats or self.chats, cfg)

    def samplers(self) -> Iterator[Row]:
        yield "The causal model", jetjax.generate(self.judge, self.chats, GREEDY)
        for name, curve in CURVES.items():
            for sampler in curve:
                yield f"{name}({dataclasses.astuple(sampler)[0]})", self.run(sampler=sampler)
        for penalty in (1.05, 1.1):
            varied = self.run(sampler=samplers.CausalWaterfall(0.6), repetition_penalty=penalty)
            yield f"CausalWaterfall(0.6), repetition_penalty={penalty}", varied
        for steps in (4, 2):
            halved = self.run(sampler="low_confidence_static", denoising_steps=steps)
            yield f"low_confidence_static in {steps} steps", halved

    def blocks(self) -> Iterator[Row]:
        for length in (4, 8, 16, 32):
            anywhere = self.run(block_length=length, sampler="low_confidence_dynamic")
            yield f"Blocks of {length}, low_confidence_dynamic", anywhere
            waterfall = self.run(block_length=length, sampler=samplers.CausalWaterfall(0.6))
            yield f"Blocks of {length}, CausalWaterfall(0.6)", waterfall

    def focus(self) -> Iterator[Row]:
        for sampler, cache in itertools.product(
            (None, "low_confidence_dynamic"), ("block", "focus")
        ):
            name = f"Blocks of 32, {sampler or 'causal_waterfall'}, cache={cache}"
            yield name, self.run(block_length=32, sampler=sampler, cache=cache)

    def grammar(self) -> Iterator[Row]:
        schema = {"properties": FORM, "required": list(FORM), "additionalProperties": False}
        form = jetjax.Grammar.json_schema(schema | {"type": "object"})
        yield "A JSON schema", self.run(grammar=form)
        yield "The same without jump-forward", self.run(grammar=form, jump_forward=False)

    def quantization(self) -> Iterator[Row]:
        yield "Nothing quantized", self.run()
        for weights, cache in ((None, "fp8"), ("fp8", None), ("fp8", "fp8"), ("int4", None)):
            model = jetjax.load(self.folder, quantize=weights)  # type: ignore[arg-type]
            limits = jetjax.EngineConfig(cache_dtype=cache)
            done = jetjax.generate(model, self.chats, GREEDY, engine_config=limits)
            yield f"Weights in {weights or '16 bits'}, cache in {cache or '16 bits'}", done

    def figures(self, completions: list[jetjax.Completion]) -> str:
        texts = [each.token_ids for each in completions]
        tokens = sum(map(len, texts))
        scores = jetjax.score(self.judge, [each.prompt_token_ids for each in completions], texts)
        loss = -sum(score.logprob for score in scores) / tokens
        speed = tokens / sum(each.forward_passes for each in completions)
        metrics = [(each.metrics, len(each.prompt_token_ids)) for each in completions]
        rows = sum(
            own.forward_tokens + own.cached_tokens - prompt for own, prompt in metrics if own
        )
        return f"{speed:.2f} | {rows / tokens:.1f} | {loss:.3f} | {repeated_share(texts):.1%}"


def repeated_share(texts: list[list[int]]) -> float:
    """The share of 4-grams of tokens that have come before in the same text."""
    grams = [[tuple(text[n : n + 4]) for n in range(len(text) - 3)] for text in texts]
    return 1 - sum(len(set(own)) for own in grams) / max(sum(map(len, grams)), 1)


def main() -> None:
    tables = ("samplers", "blocks", "focus", "grammar", "quantization")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--model", type=Path, default=HERE, help="an adapter from convert.py")
    parser.add_argument("--prompts", type=Path, default=HERE / "held_out.jsonl")
    parser.add_argument("--count", type=int, default=200, help="of the prompts")
    args = parser.parse_args()

    base = json.loads((args.model / "adapter_config.json").read_text())["base_model_name_or_path"]
    lines = args.prompts.read_text().splitlines()[-args.count :]
    chats = [[{"role": "user", "content": json.loads(line)["prompt"]}] for line in lines]
    trial = Trial(args.model, jetjax.load(args.model), jetjax.load(base), chats)
    for table in args.tables:
        print("\n| Decoding | Tokens a pass | Rows a token | The judge's loss | Repeated 4-grams |")
        print("| --- " * 5 + "|")
        for name, completions in getattr(trial, table)():
            print(f"| {name} | {trial.figures(completions)} |", flush=True)


if __name__ == "__main__":
    main()
