"""Has SmolLM2 write the prompts that this adapter was trained on, by playing the user."""

import argparse
import json
import random
from pathlib import Path

import jetjax

OPENERS = (
    *("What is", "What is the", "What are", "What does", "What happens", "What should", "Which"),
    *("Why do", "Why is", "Why does", "How do", "How do I", "How does", "How can I", "How many"),
    *("Who was", "Who", "When", "Where", "Is it", "Can you", "Could you", "Should I", "I need"),
    *("Explain", "Describe", "Tell me about", "Give me", "List", "Name", "Compare", "Suggest"),
    *("Write a", "Write a short", "Write a Python function", "Summarize", "Define", "Help me"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSONL file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tries", type=int, default=44_000, help="before repeats are dropped")
    args = parser.parse_args()

    params = jetjax.load(args.model)
    assert params.tokenizer is not None
    chat = params.tokenizer.apply_chat_template([{"role": "user", "content": "@"}], tokenize=False)
    up_to_the_user = chat.partition("@")[0]
    samples = -(-args.tries // len(OPENERS))
    cfg = jetjax.GenerationConfig(max_tokens=40, top_k=60, stop=["?", ".", "\n"], n=samples, seed=0)
    limits = jetjax.EngineConfig(max_sequences=1024)
    starts = [up_to_the_user + opener for opener in OPENERS]

    prompts = set()
    for each in jetjax.generate(params, starts, cfg, engine_config=limits):
        prompt = (OPENERS[each.prompt_index] + each.text).strip()
        if each.finish_reason == "stop" and len(prompt.split()) >= 4 and prompt[-1] != ":":
            prompts.add(prompt + ("?" if "?" in each.token_texts[-1] else "."))
    shuffled = random.Random(0).sample(sorted(prompts), len(prompts))
    args.out.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in shuffled))
    print(f"{len(shuffled):,} different prompts are in {args.out}")


if __name__ == "__main__":
    main()
