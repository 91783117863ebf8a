"""How a server's process ends."""

import os
import re
import signal
import socket
import subprocess
import sys

import httpx
from support.servers import serving

from mlxspec._signals import ending_signals


def test_closing_the_terminal_writes_the_prompt_cache(checkpoint, tmp_path, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the server would inherit it ignored.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    flags = ["--model", checkpoint("llama"), "--backend", "stock", "--port", "0", "--prompt-cache-dir", tmp_path]
    terminal, inside = os.openpty()
    with subprocess.Popen([sys.executable, "-m", "mlxspec", "serve", *flags], stderr=inside) as server:
        os.close(inside)
        try:
            with open(terminal, errors="replace") as screen:
                url = next(found[0] for line in screen if (found := re.search(r"http://[\d.:]+", line)))
            endless = {"prompt": "Hello", "logit_bias": {255: -100}, "stream": True, "max_tokens": 3000}
            with httpx.stream("POST", f"{url}/v1/completions", json=endless, trust_env=False, timeout=60) as reply:
                next(lines := reply.iter_lines())
                server.send_signal(signal.SIGHUP)
                assert "shutting down" in "".join(lines)
            server.wait(60)
        finally:
            server.kill()
    assert list(tmp_path.glob("*/*.kv"))


def test_under_nohup_a_closed_terminal_ends_nothing():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert ending_signals() == [signal.SIGTERM]
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_stop_in_the_middle_of_a_body_prints_no_traceback(checkpoint, tmp_path):
    with socket.socket() as link, serving(checkpoint("llama"), tmp_path, "--backend", "stock") as server:
        link.connect(("127.0.0.1", httpx.URL(server.url).port))
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n")
        link.sendall(b"expect: 100-continue\r\n\r\n")
        assert b"100 Continue" in link.recv(99)
        link.sendall(b"{")
    assert server.log.read_text().endswith(f"{server.url}/v1\n")
