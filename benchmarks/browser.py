"""What the benchmarks of the page share: a browser on a server, and a reply read without one."""

import argparse
import json
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from playwright.sync_api import Page, sync_playwright
from server import serving

MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
# This waits inside the page, since polling from outside would take processor time from the reply.
SEND = """async (text) => {
    const stop = document.getElementById("stop");
    const ended = new Promise((resolve) => new MutationObserver((_, observer) => {
        if (!stop.hidden) return;
        observer.disconnect();
        resolve();
    }).observe(stop, { attributes: true }));
    if (text) document.getElementById("input").value = text;
    document.querySelector(text ? "#send" : ".prompt-card").click();
    await ended;
    const { store } = await import("./static/store.js");
    const { reply } = store.conversations.get(location.hash.replace("#/chat/", "")).messages.at(-1);
    return { ...reply, rounds: reply.rounds.length };
}"""


def model_arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", required=True)
    parser.add_argument("--draft-model")
    return parser


@contextmanager
def server_address(args: argparse.Namespace, *flags: str) -> Iterator[str]:
    drafter = ["--draft-model", args.draft_model] if args.draft_model else []
    with serving("--model", args.model, *drafter, "--sampling", "greedy", *flags) as client:
        yield str(client.base_url).removesuffix("/v1/")


@contextmanager
def opened(address: str, **options: Any) -> Iterator[Page]:
    """`options` are those of a Playwright context."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or shutil.which(MAC_CHROME)
    if program is None:
        sys.exit("This needs Chromium or Chrome.")
    # Without a GPU, Chromium would emulate one on the cores that run the model.
    flags = QUIET if sys.platform == "darwin" else [*QUIET, "--disable-gpu"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=flags) as browser:
        page = browser.new_page(**options)
        page.goto(address)
        page.locator(".welcome").wait_for()
        yield page


def new_chat(page: Page, **settings: Any) -> None:
    """It gets a new salt, so that no reply is drafted from an earlier one."""
    change = "async (settings) => (await import('./static/settings.js')).change(settings)"
    page.evaluate(change, {"salt": secrets.token_hex(16)} | settings)
    page.get_by_role("link", name="New chat").click()
    page.locator(".welcome").wait_for()


def send(page: Page, text: str = "") -> dict[str, Any]:
    """Returns the reply's figures. With no text, it tries the first prompt of the first screen."""
    reply = page.evaluate(SEND, text)
    assert not reply["error"], reply["error"]
    return reply


def streamed(url: str, prompt: str) -> list[dict[str, Any]]:
    """The messages of a stream, from the API or from the page's own route."""
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "cache_salt": secrets.token_hex(16)}
    with httpx.stream("POST", url, json=body, trust_env=False, timeout=600) as response:
        response.raise_for_status()
        return [json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: {")]


def last_rounds(address: str, prompt: str) -> dict[str, Any]:
    """The page's last message about rounds, which has the reply's speed and gain."""
    return [message for message in streamed(f"{address}/page/chat", prompt) if message["type"] == "rounds"][-1]
