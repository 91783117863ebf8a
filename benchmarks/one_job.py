"""Writes prompts of one job, answering a shop's customers: some to tune on, and new ones. See docs/benchmarks.md.

The new prompts have other wordings, products, troubles and customers. All of it is model-written.
"""

import argparse
import json
import random
from pathlib import Path

# Of each list, the last third goes only into the new prompts.
WORDINGS = [
    "Write our support team's reply to this customer. {name}, order {order}: my {product} {trouble}.",
    "You answer e-mail for an online shop. {name} writes that the {product} from order {order} {trouble}. Reply.",
    "Ticket {order} from {name}: the {product} {trouble}. Draft a polite answer with the next steps.",
    "A customer called {name} says that their {product} {trouble} (order {order}). Write back to them.",
    "Customer: {name}\nOrder: {order}\nComplaint: the {product} {trouble}\n\nCompose the shop's response.",
    'Please respond on behalf of customer service: "The {product} of order {order} {trouble}. Regards, {name}"',
]
PRODUCTS = [
    *("desk lamp", "coffee grinder", "raincoat", "office chair", "keyboard", "frying pan", "yoga mat", "bookshelf"),
    *("hair dryer", "monitor", "sleeping bag", "doorbell", "wool rug", "air purifier", "scooter", "wall clock"),
    *("speaker", "garden hose", "baby stroller", "sewing machine", "helmet", "microwave", "duvet", "chess set"),
]
TROUBLES = [
    *("arrived broken", "has not arrived after three weeks", "is the wrong colour", "was charged twice"),
    *("came without its manual", "stopped working after two days", "is smaller than described", "has a part missing"),
    *("went to my old address", "smells of chemicals", "looks as if it had been used", "is cheaper on your site now"),
]
NAMES = ["Maria", "John", "Aisha", "Chen", "Pedro", "Laura", "Sam", "Olga", "Ravi", "Hannah", "Yusuf", "Ingrid"]


def prompts(count: int, are_new: bool) -> list[str]:
    rng = random.Random(are_new)

    def pick(values: list[str]) -> str:
        cut = len(values) * 2 // 3
        return rng.choice(values[cut:] if are_new else values[:cut])

    def prompt() -> str:
        order = rng.randint(10_000, 99_999)
        return pick(WORDINGS).format(name=pick(NAMES), order=order, product=pick(PRODUCTS), trouble=pick(TROUBLES))

    return [prompt() for _ in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a folder")
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in {"tune.jsonl": prompts(2000, False), "new.jsonl": prompts(32, True)}.items():
        lines = (json.dumps({"category": "job", "prompt": prompt}) + "\n" for prompt in chosen)
        (folder / name).write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
