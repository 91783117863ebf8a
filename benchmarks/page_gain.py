"""The error of the page's estimate of the gain, against `bench`'s own runs of the same prompts, taken in turn.

A reply's true gain is its speed over that of `bench`'s plain decoding. `bench`'s gain is from a drafting run of its
own, so it also differs by the controller's choices.
"""

from statistics import geometric_mean, median

from browser import last_rounds, model_arguments, server_address
from compare import table

from mlxspec._config import LoadConfig
from mlxspec._tools.bench import arms, bench, suite


def main() -> None:
    parser = model_arguments(__doc__)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--every", type=int, default=1, help="take one prompt in this many")
    args = parser.parse_args()
    config = LoadConfig().updated(model=args.model, draft_model=args.draft_model, max_tokens=args.max_tokens)
    [core] = bench.engines(config, []).values()
    plain, drafting = arms.plain(core), arms.arm(core, "auto")
    tasks = suite.tasks(core, suite.read(None, []), [0])[:: args.every]
    rows = []
    gains = []
    with server_address(args, "--max-tokens", str(args.max_tokens)) as address:
        drafting.run(tasks[0].tokens, 0.0)
        last_rounds(address, tasks[0].text)
        for task in tasks:
            reply = last_rounds(address, task.text)
            plain_speed = plain.run(task.tokens, 0.0)["tps"]
            benched = drafting.run(task.tokens, 0.0)["tps"] / plain_speed
            true = reply["speed"] / plain_speed
            shown = ["withheld", ""]
            if gain := reply["gain"]:
                estimate = gain["plainSeconds"] / gain["seconds"]
                gains.append((estimate, true, benched))
                shown = [f"{estimate:.2f}", f"{estimate / true - 1:+.1%}"]
            rows.append([task.category, f"{benched:.2f}", f"{true:.2f}", *shown])
    table(["Prompt", "bench", "True gain", "Estimate", "Error"], *rows)
    if gains:
        errors = [abs(estimate / true - 1) for estimate, true, _ in gains]
        print(f"Of {len(gains)} estimates, the median error is {median(errors):.1%}, and the worst {max(errors):.1%}.")
        print(
            "Geometric means: estimate {:.2f}, true {:.2f}, bench {:.2f}.".format(
                *map(geometric_mean, zip(*gains, strict=True))
            )
        )


if __name__ == "__main__":
    main()
