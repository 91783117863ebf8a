"""The commands whose stored files tests/release holds."""

PROMPT = "one two three, one two three, one"
CACHED = list(range(3, 43))  # This prompt is in the stored prompt cache.

# Paths are relative to a copy of the stored files, because those name the model as it was typed.
HYBRID = ["--model", "converted", "--backend", "stock"]
LLAMA = ["--model", "llama", "--backend", "stock"]
BENCH = ["bench", *HYBRID, "--prompts", "prompts.txt", "--methods", "mtp:2,ngram", "--repeats", "1", "-m", "6"]
BENCH += ["--no-mlx-lm", "--log", "bench.jsonl", "--json"]
TRAIN = ["train", *LLAMA, "--prompts", "prompts.txt", "--output", "resumed"]
TUNE = [*TRAIN, "--draft-model", "trained", "--output", "continued"]
REPORTS = {
    "generate": ["generate", *HYBRID, "--prompt", PROMPT, "-m", "8", "--json"],
    "plan": ["plan", "--model", "converted", "--chip", "M2 Max", "--memory", "32", "--json"],
    "check": [
        "check",
        *HYBRID,
        "--draft-model",
        "converted",
        "--method",
        "draft-model",
        "--prompt",
        PROMPT,
        "-m",
        "8",
        "--json",
    ],
}


def key_paths(value, path=""):
    """Every key in a JSON value, as a path such as `.choices[].message.role`."""
    found = set()
    if isinstance(value, dict):
        for key, child in value.items():
            found |= {f"{path}.{key}"} | key_paths(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            found |= key_paths(child, f"{path}[]")
    return found
