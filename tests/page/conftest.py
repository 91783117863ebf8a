"""The server and the browser of the page's tests. The server runs in this process, so a test can hold it still."""

import http.server
import math
import shutil
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import mlx.core as mx
import pytest
import uvicorn
from support.clock import ClockedController
from support.tiny import seeing, talker

from mlxspec._api import load_core
from mlxspec._serve.guard import Guard
from mlxspec._serve.models import ServedModel
from mlxspec._serve.routes import application
from mlxspec._serve.server import HttpServer
from mlxspec._serve.worker import ServerLimits, Worker

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
MAC_CHROME = Path("/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Stepper(threading.Thread):
    """It loads the models and steps their worker, as a server's main thread does."""

    def __init__(self, models):
        super().__init__(daemon=True)
        self.models = models
        self.steps_left = math.inf  # Only steps that have a request count.
        self.ready = threading.Event()

    def run(self):
        mx.disable_compile()
        try:
            self.worker = worker = Worker(self.models, ServerLimits())
        finally:
            self.ready.set()
        while not worker.stopping:
            if self.steps_left > 0:
                worker.step(0 if worker.streams else 0.05)
                self.steps_left -= bool(worker.streams)
            else:
                time.sleep(0.01)


@contextmanager
def listening(worker, guard):
    server = HttpServer(uvicorn.Config(application(worker, guard), log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[bound]])
        thread.start()
        yield url
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def elsewhere():
    """Another host, on loopback, that notes what it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response_only(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{other.server_port}", asked=asked)
        other.shutdown()


@pytest.fixture(scope="module")
def running(tmp_path_factory, elsewhere, probed_once):
    """It has two addresses, and the second wants a key."""
    folder = tmp_path_factory.mktemp("page")
    talker.write_talker(folder / "talker", elsewhere.url)
    seeing.write("qwen3_5", folder / "seer")

    def load(name, **options):
        core = load_core(folder / name, backend="stock", **options)
        return core.variant(core.methods)

    models = [
        ServedModel("talker", partial(load, "talker", top_k=40, prefill_step_size=64)),
        ServedModel("seer", partial(load, "seer", method="none", max_tokens=3), can_see=True),
        ServedModel("fixed", partial(load, "talker", num_draft_tokens=4)),
    ]
    stepper = Stepper(models)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlxspec._engine.core.Controller", ClockedController)
        stepper.start()
        stepper.ready.wait()
    key = "sésame"
    with ExitStack() as stack:
        url = stack.enter_context(listening(stepper.worker, Guard("127.0.0.1")))
        keyed_url = stack.enter_context(listening(stepper.worker, Guard("127.0.0.1", key)))
        client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        yield SimpleNamespace(url=url, keyed_url=keyed_url, key=key, http=client, stepper=stepper)
    stepper.worker.stopping = True
    stepper.join()


@pytest.fixture
def server(running):
    yield running
    running.stepper.steps_left = math.inf


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, [*BROWSERS, MAC_CHROME])), None)
    if program is None:
        pytest.skip("the page's tests need Chromium or Chrome, and neither is installed")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield launched
        launched.close()


@pytest.fixture
def page(browser, server):
    """The page in a browser that has stored nothing. A script's error or a breach of its policy fails the test."""
    context = browser.new_context(
        viewport={"width": 1000, "height": 700}, permissions=["clipboard-read", "clipboard-write"]
    )
    errors = []
    context.on("weberror", lambda error: errors.append(error.error.message))
    context.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    opened = context.new_page()
    opened.goto(server.url)
    opened.locator(".welcome").wait_for()
    yield opened
    context.close()
    assert errors == []
