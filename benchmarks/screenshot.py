"""Takes the README's screenshot: a real reply with its drafting shown. Run it on a quiet machine."""

import io
from pathlib import Path

from browser import model_arguments, new_chat, opened, send, server_address
from compare import WORKLOADS
from PIL import Image

PROMPT = (
    "Rename t to subtotal. Give the whole function, and then say in one sentence what it does.\n\n"
    "```python\n"
    "def total_price(items, tax_rate):\n"
    "    t = sum(item.price * item.quantity for item in items)\n"
    "    return round(t * (1 + tax_rate), 2)\n"
    "```"
)


def main() -> None:
    parser = model_arguments(__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/page.png")
    args = parser.parse_args()
    screen = {"viewport": {"width": 1120, "height": 860}, "device_scale_factor": 1.5, "color_scheme": "light"}
    with server_address(args, "--max-tokens", "128") as address, opened(address, **screen) as page:
        # The controller first gets to know the machine, as it has after a minute's use.
        for work in WORKLOADS[:6:2]:
            new_chat(page)
            send(page, work["prompt"])
        new_chat(page, showsRejected=True)
        print(send(page, PROMPT))
        page.locator(".gain").click()
        runs = page.locator(".tokens .prompt")
        runs.nth(runs.count() - 3).hover()
        picture = Image.open(io.BytesIO(page.screenshot()))
    picture.convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(args.output, optimize=True)


if __name__ == "__main__":
    main()
