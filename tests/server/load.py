"""Mixed requests from many clients, with bad ones and disconnects: `python -m tests.server.load`.

It raises unless every reply that was waited for equals `generate`'s, and all pages come back.
"""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from jetjax import GenerationConfig
from tests.helpers import golden_model, ids, small_engine
from tests.server.harness import is_idle, running, send, wait_until

BAD = [{"temperature": -1}, {"n": 10**6}, {"sampler": "best"}, {"guided_regex": "("}, {"x": 1}]


def plan(index):
    """A prompt, its settings, whether it streams, and what becomes of it."""
    rng = random.Random(index)
    prompt = ids(32) * rng.randint(0, 1) + ids(rng.randint(1, 20), index)
    if rng.random() < 0.5:
        prompt = [{"role": "user", "content": f"the {index} cats"}]
    settings = {"max_tokens": rng.randint(1, 16), "seed": index, "n": rng.choice([1, 1, 1, 3])}
    settings |= rng.choice(
        [
            {"temperature": 0},
            {"top_k": 5, "denoising_steps": 2},
            {"stop": ["e", " a"]},
            {"grammar": {"regex": "[a-z]{3}-[0-9]{4}"}},
            {"sampler": "token_editing", "logit_bias": {"7": 5}},
            {"sampler": "sequential", "frequency_penalty": 1},
        ]
    )
    return prompt, settings, rng.random() < 0.5, rng.choice(["waits"] * 8 + ["leaves", "is bad"])


def client(port, index):
    """Each choice's token ids and text, if it waits for them."""
    prompt, settings, stream, fate = plan(index)
    chat = isinstance(prompt[0], dict)
    body = {"messages" if chat else "prompt": prompt, "stream": stream, "return_token_ids": True}
    body |= settings | (BAD[index % len(BAD)] if fate == "is bad" else {})
    connection = send(port, f"/v1/{'chat/' * chat}completions", body)
    try:
        if fate == "leaves":
            return stream and connection.getresponse().read(400)
        response = connection.getresponse()
        assert response.status == (400 if fate == "is bad" else 200), (index, response.read())
        *events, last, _ = (
            response.read().decode().split("\n\n")
            if stream and fate == "waits"
            else (response.read().decode(), "data: [DONE]", "")
        )
    finally:
        connection.close()
    assert last == "data: [DONE]", index
    choices = [([], "")] * settings["n"]
    for choice in (
        c for e in events for c in json.loads(e.removeprefix("data: ")).get("choices", ())
    ):
        (tokens, text), message = (
            choices[choice["index"]],
            choice.get("delta", choice.get("message")),
        )
        new = message.get("content", "") if chat else choice["text"]
        choices[choice["index"]] = (tokens + choice.get("token_ids", []), text + new)
    return choices


def run(requests, clients):
    params = golden_model("sdar")
    with running(params, {"num_pages": 32}) as server, ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda index: client(server.port, index), range(requests)))
        wait_until(lambda: is_idle(server.engine))
    plans = list(map(plan, range(requests)))
    waited = [index for index, (*_, fate) in enumerate(plans) if fate == "waits"]
    configs = [GenerationConfig.recommended(params, **plans[index][1]) for index in waited]
    expected = small_engine(params).generate([plans[index][0] for index in waited], configs)
    for own in expected:
        index = waited[own.prompt_index]
        assert replies[index][own.sample_index] == (own.token_ids, own.text), index
    return Counter(fate for *_, fate in plans)


if __name__ == "__main__":
    print(run(5000, 64))
