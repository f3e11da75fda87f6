"""The clients of `jetjax bench serve`, as a script: request bodies in, and timings out, as JSON."""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_STREAM = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}


def stream(port: int, body: dict[str, Any]) -> tuple[list[float], int]:
    """When each block came, counted from the request, and the number of tokens."""
    started, arrivals, tokens = time.perf_counter(), [], None
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body | _STREAM))
    for line in connection.getresponse():
        if line.strip() not in (b"", b"data: [DONE]"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(event["error"]["message"])
            if event["choices"]:
                arrivals.append(time.perf_counter() - started)
            else:
                tokens = event["usage"]["completion_tokens"]
    assert tokens is not None, "the stream was cut"
    return arrivals, tokens


def main() -> None:
    port, bodies, started = int(sys.argv[1]), json.load(sys.stdin), time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        arrivals, tokens = zip(*pool.map(lambda body: stream(port, body), bodies), strict=True)
    seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "tokens": sum(tokens), "arrivals": arrivals}))


if __name__ == "__main__":
    main()
