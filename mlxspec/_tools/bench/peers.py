"""Other engines' plain decoding, timed as ours is: tokens after the first, over the time after the first."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_sampler

from ... import _machine
from ..._checkpoint import language_model
from ..._engine.core import EngineCore
from ..._errors import MlxspecError, brief
from ..._model.parts import recast
from .arms import Arm, Run

SLOW_BYTES = 20e6  # On a CPU, stock MLX takes seconds for each token on more weights than this.
SAMPLE = 4  # Such a model is timed on only this many tokens.


def _stock(network: Any, limit: int, eos_tokens: set[int], prompt: list[int], temp: float) -> Run:
    tokens = []
    times = []
    started = time.perf_counter()
    for token, _ in generate_step(mx.array(prompt), network, max_tokens=limit, sampler=make_sampler(temp)):
        times.append(time.perf_counter())
        if token in eos_tokens:
            break
        tokens.append(token)
    mx.synchronize()
    speed = (len(tokens) - 1) / (times[-1] - times[0]) if len(tokens) > 1 else 0.0
    return {"tps": speed, "ttft": times[0] - started, "tokens": tokens}


def mlx_lm(core: EngineCore, adapter_path: str | None, trust_remote_code: bool) -> Arm | str:
    """Returns an arm, or a note for the report where mlx-lm cannot be one."""
    source = core.source
    size = core.target.weight_bytes
    assert source.folder is not None
    if mx.get_active_memory() + size > 0.8 * (_machine.gpu_memory() or _machine.memory()):
        return "mlx-lm was not timed: a second copy of the weights does not fit. Run mlx_lm.benchmark by itself."
    network = language_model.open_folder(source.folder, source.name, trust_remote_code, adapter_path).network
    on_cpu = mx.default_device() == mx.cpu
    if on_cpu:
        network.set_dtype(mx.float32)  # This is its fastest type on a CPU.
    elif core.target.dtype == mx.float16:
        recast(network, mx.float16)  # A short name may have cast ours.
    mx.eval(network.parameters())
    if not on_cpu or size < SLOW_BYTES:
        limit = core.defaults.max_tokens or -1
        return Arm("mlx-lm", partial(_stock, network, limit, set(source.tokenizer.eos_token_ids)))
    started = time.perf_counter()
    _stock(network, SAMPLE, set(), [1], 0.0)
    speed = (SAMPLE + 1) / (time.perf_counter() - started)  # mlx-lm runs one pass ahead.
    return f"mlx-lm is too slow on a CPU for the whole suite: {speed:.2g} tokens/s, in float32, on {SAMPLE} tokens."


def _llama_bench(command: list[str], limit: int, prompt: list[int], _: float) -> Run:
    def speed(*flags: object) -> float:
        try:
            output = subprocess.run([*command, *map(str, flags)], capture_output=True, check=True).stdout
            return float(json.loads(output)[0]["avg_ts"])
        except (OSError, subprocess.CalledProcessError, ValueError, LookupError, TypeError) as error:
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-200:] or brief(error)
            raise MlxspecError(f"{command[0]} failed: {said}. Check --llama-cpp and --gguf.") from error

    size = len(prompt)
    return {"tps": speed("-p", 0, "-n", limit, "-d", size), "ttft": size / speed("-p", size, "-n", 0)}


def llama_cpp(programs: Path | None, gguf: Path | None, limit: int) -> Arm | None:
    """`llama-bench` takes no text, so it runs as many tokens after as long a context."""
    if programs is None and gguf is None:
        return None
    program = programs / "llama-bench" if programs and programs.is_dir() else programs
    if not (program and program.is_file() and gguf and gguf.is_file()):
        raise MlxspecError(
            "--llama-cpp must be the folder that holds llama-bench, and --gguf the same model as a GGUF file. "
            "Give both, or neither."
        )
    threads = ["-t", _machine.cores()] if mx.default_device() == mx.cpu else []
    command = [program.absolute(), "-m", gguf.absolute(), *threads, "-r", 1, "-o", "json"]
    return Arm("llama.cpp", partial(_llama_bench, list(map(str, command)), limit))
