"""The speed of a reply that is streamed to the page with its drafting shown, against one over the plain API.

The server times both. The page's stream is also read with no browser, which tells the server's cost from that of a
browser on the same cores.
"""

import statistics
import time

from browser import last_rounds, model_arguments, new_chat, opened, send, server_address, streamed
from compare import WORKLOADS, table

API = "Plain API"
SETTLING_SECONDS = 0.5  # The browser gets this long to finish with one reply before the next is timed.


def main() -> None:
    parser = model_arguments(__doc__)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=12)
    parser.add_argument("--num-draft-tokens", help="a fixed depth has less noise than the controller's choices")
    args = parser.parse_args()
    depth = ["--num-draft-tokens", args.num_draft_tokens] if args.num_draft_tokens else []
    with server_address(args, "--max-tokens", str(args.max_tokens), *depth) as address, opened(address) as page:

        def over_the_api(prompt: str) -> float:
            return streamed(f"{address}/v1/chat/completions", prompt)[-1]["timings"]["predicted_per_second"]

        def in_the_browser(prompt: str) -> float:
            new_chat(page)
            speed = send(page, prompt)["speed"]
            assert page.locator(".tokens").count() == 1
            return speed

        arms = {
            API: over_the_api,
            "The page's stream, with no browser": lambda prompt: last_rounds(address, prompt)["speed"],
            "The page in a browser, drafting shown": in_the_browser,
        }
        send(page)  # This warms the server up, and has later replies show their drafting.
        speeds: dict[str, list[float]] = {name: [] for name in arms}
        for turn in range(args.repeats):
            names = list(arms)
            for name in names[turn % 3 :] + names[: turn % 3]:
                time.sleep(SETTLING_SECONDS)
                speeds[name].append(arms[name](WORKLOADS[turn % len(WORKLOADS)]["prompt"]))
    rows = []
    for name, own in speeds.items():
        ratios = [speed / plain for speed, plain in zip(own, speeds[API], strict=True)]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        rows.append([name, f"{statistics.median(own):.1f}", spread])
    table(["Reader", "Tokens/s", "Against the API"], *rows)


if __name__ == "__main__":
    main()
