"""Long prompts on the server: a restart with the disk tier, and a crowd under a memory limit."""

import argparse
import json
import random
import re
import resource
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
from compare import WORKLOADS, table
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from openai import OpenAI
from server import PREFIX, serving
from tokenizers import Tokenizer, models

RESTARTS = 3
IDLE_SECONDS = 20  # The first server is idle for this long, and its draft model reads the prompt meanwhile.
CROWD = range(15_000, 20_001, 1000)
MEMORY_LIMIT = "6GB"
# One layer of 8,192 keys and values in float32 takes 64 kB a token, as Qwen3.6-27B's cache does. Prefill never
# needs the last layer's attention, so on stock MLX this fills the memory in a minute instead of half an hour.
WIDE = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
WIDE |= {"num_attention_heads": 64, "head_dim": 128, "rms_norm_eps": 1e-6, "max_position_embeddings": 32_768}


def first_token(client: OpenAI, text: str) -> tuple[float, int, int, int]:
    """Returns the seconds to the first token, and the counts of prompt, cached and draft tokens.

    It must be the server's first request, since only the server's metrics count draft tokens.
    """
    messages = [{"role": "user", "content": f"{text}\n\nWrite a Python function that counts those words."}]
    settings = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 32}
    started = time.perf_counter()
    times = []
    for chunk in client.chat.completions.create(model="", messages=messages, **settings):
        if chunk.choices and chunk.choices[0].delta.content:
            times.append(time.perf_counter() - started)
    metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    drafted = int(float(re.search(r'tokens_total\{kind="drafted"\} (\S+)', metrics)[1]))
    return times[0], chunk.usage.prompt_tokens, chunk.usage.prompt_tokens_details.cached_tokens, drafted


def restart(args: argparse.Namespace) -> None:
    words = re.findall(r"\b[a-z]{2,5}\b", " ".join(work["prompt"] for work in WORKLOADS))
    text = " ".join(random.Random(0).choices(words, k=PREFIX))
    rows = []
    # Without lookup, every draft token shows that the draft model's cache came back too.
    flags = ["--model", args.model, "--draft-model", args.draft_model, "--method", "draft-model"]
    with tempfile.TemporaryDirectory() as folder:
        for start in range(1 + RESTARTS):
            with serving(*flags, "--prompt-cache-dir", folder) as client:
                rows.append(first_token(client, text))
                if not start:
                    time.sleep(IDLE_SECONDS)
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*.kv"))
    header = ["Start", "First token, s", "Prompt tokens", "Cached", "Draft tokens"]
    table(header, *([number + 1, f"{seconds:.2f}", *counts] for number, (seconds, *counts) in enumerate(rows)))
    ratio = rows[0][0] / statistics.median(seconds for seconds, *_ in rows[1:])
    print(f"After a restart the first token came {ratio:.0f} times sooner. The folder took {stored / 1e6:.0f} MB.")


def write_wide_model(folder: Path) -> None:
    network = llama.Model(llama.ModelArgs.from_dict(WIDE))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(network.parameters())))
    (folder / "config.json").write_text(json.dumps(WIDE))
    Tokenizer(models.WordLevel({f"t{index}": index for index in range(256)}, "t0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "t0"}')


def crowd(_: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_wide_model(Path(folder))
        with serving("--model", folder, "--backend", "stock", "--memory-limit", MEMORY_LIMIT) as client:

            def answer(number: int) -> list[object]:
                prompt = random.Random(number).choices(range(1, 256), k=CROWD[number])
                patient = client.with_options(timeout=None, max_retries=0)
                reply = patient.completions.create(model="", prompt=prompt, max_tokens=8, logit_bias={"0": -100})
                return [reply.usage.prompt_tokens, reply.usage.completion_tokens]

            with ThreadPoolExecutor(len(CROWD)) as clients:
                table(["Prompt tokens", "Reply tokens"], *clients.map(answer, range(len(CROWD))))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024  # Linux counts it in KiB.
    print(f"The server's peak resident memory was {peak / 1e9:.2f} GB, under a limit of {MEMORY_LIMIT}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("crowd").set_defaults(run=crowd)
    restarting = commands.add_parser("restart")
    restarting.add_argument("--model", required=True)
    restarting.add_argument("--draft-model", required=True)
    restarting.set_defaults(run=restart)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
