"""`mlxspec serve` on loopback, as a process of its own or with a worker that the test steps."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import uvicorn

from mlxspec._serve.guard import Guard
from mlxspec._serve.routes import application
from mlxspec._serve.server import HttpServer


@contextmanager
def serving(model, folder, *flags):
    log = folder / "server.log"
    command = [sys.executable, "-m", "mlxspec", "serve", "--model", model, "--port", 0, *flags]
    with log.open("w") as errors:
        process = subprocess.Popen(list(map(str, command)), stderr=errors)
    try:
        while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        with httpx.Client(base_url=found[1], trust_env=False, timeout=60) as http:
            yield SimpleNamespace(url=found[1], http=http, process=process, log=log)
    finally:
        process.terminate()
        assert process.wait(20) == 0
    assert "Traceback" not in log.read_text() and "error:" not in log.read_text(), log.read_text()[-3000:]


@contextmanager
def in_process(worker):
    http_server = HttpServer(uvicorn.Config(application(worker, Guard("127.0.0.1")), log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        address = bound.getsockname()
        thread = threading.Thread(target=http_server.run, args=[[bound]])
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False, timeout=30) as http:
                yield SimpleNamespace(worker=worker, http=http, address=address)
        finally:
            http_server.should_exit = True
            thread.join()


def stepping(server, work):
    with ThreadPoolExecutor(1) as client:
        outcome = client.submit(work)
        while not outcome.done():
            server.worker.step(0.01)
        return outcome.result()


def two_free_ports():
    """The first of two in a row, below the range that connections take theirs from."""
    for port in range(20_000 + 2 * (os.getpid() % 4000), 32_000, 2):
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
