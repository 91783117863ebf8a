"""Takes the README's screenshot: a real reply with its drafting shown. Run it on a quiet machine."""

import io
from pathlib import Path

from browser import model_arguments, new_chat, opened, send, server_address
from compare import WORKLOADS
from PIL import Image


def main() -> None:
    parser = model_arguments(__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "docs/page.png")
    args = parser.parse_args()
    screen = {"viewport": {"width": 1240, "height": 950}, "device_scale_factor": 1.5, "color_scheme": "light"}
    with server_address(args, "--max-tokens", "128") as address, opened(address, **screen) as page:
        # The controller first gets to know the machine, as it has after a minute's use.
        for work in WORKLOADS[:8:3]:
            new_chat(page)
            send(page, work["prompt"])
        new_chat(page, showsRejected=True)
        print(send(page))
        copied = page.locator(".tokens .prompt + .prompt + .prompt + .prompt")
        if copied.count():
            copied.first.hover()
        picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT).save(args.output, optimize=True)


if __name__ == "__main__":
    main()
