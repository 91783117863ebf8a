"""How long the page's frames take with a very long reply, and with a very long conversation.

A small, fast model is the hard case. Its end tokens are forbidden, so that it writes as much as it is asked to.
"""

import json
import statistics
from collections.abc import Callable
from pathlib import Path

from browser import model_arguments, new_chat, opened, send, server_address
from compare import WORKLOADS, table
from playwright.sync_api import Page

import mlxspec

PROMPT = "Write a long tutorial on Python, with headings, lists and many examples of code."
RECORD = """() => {
    const gaps = window.gaps = [];
    let last = performance.now();
    requestAnimationFrame(function frame() {
        gaps.push(performance.now() - last);
        last = performance.now();
        if (window.gaps === gaps) requestAnimationFrame(frame);
    });
}"""
STOP = "() => { const gaps = window.gaps; window.gaps = null; return gaps; }"
SCROLL = """async () => {
    const scroller = document.getElementById("scroller");
    for (let frames = 0; frames < 600 && scroller.scrollTop > 0; frames += 1) {
        scroller.scrollTop -= 120;
        await new Promise(requestAnimationFrame);
    }
}"""


def frames(page: Page, name: str, action: Callable[[], object]) -> list[object]:
    page.evaluate(RECORD)
    action()
    page.wait_for_timeout(300)
    gaps = sorted(page.evaluate(STOP))
    slow = sum(gap > 50 for gap in gaps)
    return [
        name,
        len(gaps),
        *(f"{gap:.0f}" for gap in (statistics.median(gaps), gaps[99 * len(gaps) // 100], gaps[-1])),
        slow,
    ]


def import_long_conversation(page: Page, length: int) -> None:
    """It repeats the messages of the conversation that is open."""
    page.locator("#conversations li:has([aria-current])").hover()
    with page.expect_download() as download:
        page.get_by_role("button", name="Export", exact=True).click()
    data = json.loads(Path(download.value.path()).read_bytes())
    [conversation] = data["conversations"]
    given = conversation["messages"]
    messages = [given[index % len(given)] | {"id": f"m{index}", "parent": f"m{index - 1}"} for index in range(length)]
    messages[0]["parent"] = ""
    conversation |= {"id": "long", "title": "The long one", "messages": messages, "leaf": messages[-1]["id"]}
    file = {"name": "long.json", "mimeType": "application/json", "buffer": json.dumps(data).encode()}
    page.locator("#import-file").set_input_files(file)
    page.get_by_role("link", name="The long one").wait_for()


def open_long_conversation(page: Page) -> None:
    page.get_by_role("link", name="The long one").click()
    page.locator(".reply").first.locator(".markdown > :not(.tail)").first.wait_for(state="attached")


def main() -> None:
    parser = model_arguments(__doc__)
    parser.add_argument("--tokens", type=int, default=5000)
    parser.add_argument("--messages", type=int, default=200)
    args = parser.parse_args()
    forbidden = dict.fromkeys(mlxspec.load(args.model, method="none").tokenizer.eos_token_ids, -100)
    endless = {"extra": json.dumps({"logit_bias": forbidden, "seed": 1})}
    rows = []
    with server_address(args) as address, opened(address) as page:

        def toggle_drafting() -> None:
            page.locator(".gain").last.click()

        def write_long_reply() -> None:
            assert send(page, PROMPT)["written"] == args.tokens

        new_chat(page, sampling={"max_tokens": 200})
        for work in WORKLOADS[:8:2]:
            send(page, work["prompt"])
        import_long_conversation(page, args.messages)
        rows.append(frames(page, f"Opening {args.messages} messages", lambda: open_long_conversation(page)))
        rows.append(frames(page, "Scrolling up through them", lambda: page.evaluate(SCROLL)))
        rows.append(
            frames(page, "Typing below them", lambda: page.locator("#input").press_sequentially(PROMPT, delay=30))
        )
        # The history would not fit a small model's context, so the server is sent only its last message.
        page.route("**/page/chat", lambda route: route.continue_(post_data=last_message(route.request.post_data_json)))
        rows.append(frames(page, "A reply below them", lambda: send(page, PROMPT)))
        page.unroute("**/page/chat")

        for view in ("Markdown", "drafting"):
            new_chat(page, sampling={"max_tokens": args.tokens, "temperature": 0.7}, **endless)
            rows.append(frames(page, f"A reply of {args.tokens} tokens, as {view}", write_long_reply))
            rows.append(frames(page, "Switching its view", toggle_drafting))
    table(["Action", "Frames", "Median, ms", "99th percentile", "Longest", "Over 50 ms"], *rows)


def last_message(body: dict[str, list[object]]) -> str:
    return json.dumps(body | {"messages": body["messages"][-1:]})


if __name__ == "__main__":
    main()
