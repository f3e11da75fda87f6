"""The `serve` command, and the server under load."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest

from jetjax.cli import main
from jetjax.server.service import Service
from tests.helpers import GOLDEN
from tests.server import load
from tests.server.harness import KEY, ask, send


@pytest.mark.slow
def test_a_short_load_loses_and_changes_nothing():
    assert min(load.run(80, 16).values()) >= 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "pass --api-key"),
        (["--api-key", ""], "is empty"),
        (["--port", "-1"], "--port"),
    ],
)
def test_it_does_not_start_open_or_broken(flags, words, capsys):
    assert main(["serve", *flags]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_it_serves_the_demo_and_sigterm_lets_a_request_finish():
    command = [sys.executable, "-m", "jetjax", "serve", "--port", "0"]
    environment = os.environ | {"JETJAX_API_KEY": KEY}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=GOLDEN.parents[1], env=environment, **pipes) as process:
        try:
            port = int(
                next(filter(None, (re.search(r"ready at .*:(\d+)", x) for x in process.stdout)))[1]
            )
            assert [ask(port, path, None, {})[0] for path in ("/health", "/v1/models")] == [
                200,
                401,
            ]
            body = {"model": "demo", "messages": [{"role": "user", "content": "Sort: 42, 7, 19"}]}
            _, reply = ask(port, "/v1/chat/completions", body | {"temperature": 0})
            assert reply["choices"][0]["message"]["content"] == "7, 19, 42"
            body |= {"stream": True, "ignore_eos": True, "sampler": "sequential", "max_tokens": 96}
            response = send(port, "/v1/chat/completions", body).getresponse()
            process.send_signal(signal.SIGTERM)
            *_, last, done, _ = response.read().split(b"\n\n")
            assert (
                json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] == "length"
            )
            assert (done, process.wait(60)) == (b"data: [DONE]", 0)
            log = process.stdout.read()
            assert "POST /v1/chat/completions" in log
            assert "Sort" not in log
        finally:
            process.kill()


@pytest.mark.slow
def test_bench_reports_speed_and_latency_and_leaves_the_processs_logging_alone(capsys):
    closed = []
    handler = logging.Handler()
    handler.close = lambda: closed.append(handler)
    flags = ["--model", str(GOLDEN / "sdar"), "--shrink", "32", "--runs", "1", "--json"]
    with mock.patch.object(Service, "warm_up", autospec=True, side_effect=Service.warm_up) as warm:
        assert main(["bench", "serve", *flags]) == 0
    assert warm.called  # Else a GPU's engine would keep to coarse buckets.
    assert not closed
    [result] = json.loads(capsys.readouterr().out)
    assert result["tokens_per_second"] > 0
    for name in ("first_token_seconds", "between_blocks_seconds"):
        assert 0 < result[name][0] <= result[name][1]
