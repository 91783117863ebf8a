"""What the manual's examples run on: a tiny model behind every id of the catalogue, and `serve` on a thread."""

import json
import threading
import time
from contextlib import contextmanager
from itertools import pairwise
from types import SimpleNamespace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

from mlxspec._cli.app import run
from mlxspec._resolve import catalogue
from mlxspec._serve import server
from support.tiny import block_heads, embedders, seeing
from support.tiny.checkpoint import byte_symbols, write_json
from support.tiny.configs import EOS

CALL = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
SCRIPTS = [
    ["<|say|>", "Alfa", " Bravo", " Charlie", " Delta", " Echo", " Foxtrot", " Golf", " Hotel", " India", " Juliett."],
    ["<|call|>", "<tool_call>", CALL, "</tool_call>"],
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
]
# The words take the ids of control characters, so that the vocabulary keeps the size that the tiny heads have.
IDS = dict(zip((word for script in SCRIPTS for word in script), range(14, 32), strict=True))
CLOSERS = [EOS, *b'"}],']  # Off its scripts the model prefers these, in this order, so any JSON soon ends.
TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call.name }} {{ tool_call.arguments | tojson }}</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{{ '<|call|>' if tools and messages[-1].role != 'tool' else '<|say|>' }}{% endif %}"
)
HEADS = {"dflash2": "dflash2", "dspark": "dspark_qwen3_5"}


def _scripted(tensors):
    """The next token depends on the last alone, and the MTP head knows it."""
    table, output = tensors["model.language_model.embed_tokens.weight"], 0.3 * tensors["lm_head.weight"]
    table[:, 0] = output[:, 0] = 0
    for script in SCRIPTS:
        for token, following in pairwise([*map(IDS.get, script), EOS]):
            output[following] += 5 * table[token] / np.linalg.norm(table[token])
    table[:, 0] = 4
    output[CLOSERS, 0] = np.linspace(6, 4, len(CLOSERS))
    mixing = ("o_proj.weight", "out_proj.weight", "down_proj.weight")
    quiet = {name: 0.02 * x for name, x in tensors.items() if name.endswith(mixing)}
    passing_on = np.eye(*tensors["mtp.fc.weight"].shape, dtype=np.float32)
    return tensors | quiet | {"lm_head.weight": output, "mtp.fc.weight": passing_on}


def write_model(folder):
    """It has the 27B's layout, sees, answers briefly, calls a tool, and fills in the middle."""
    seeing.write("qwen3_5", folder, edit=_scripted, template=TEMPLATE)
    path = folder / "tokenizer.json"
    stored = json.loads(path.read_bytes())
    for word, token in IDS.items():
        stored["model"]["vocab"][word] = stored["model"]["vocab"].pop(byte_symbols()[token])
    write_json(path, stored)
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in IDS])
    tokenizer.save(str(path))
    return folder


def repositories(folder):
    """Maps the catalogue's ids, and no others, to tiny checkpoints. So an example with an unknown name fails."""
    original = write_model(folder / "original")
    heads = {method: block_heads.write(name, folder / method) for method, name in HEADS.items()}
    found = dict.fromkeys(catalogue._document()["embedding_models"], embedders.write("bert", folder / "embedder"))
    for entry in catalogue.entries():
        found[entry["id"]] = original
        found |= {each["id"]: heads[each["method"]] for each in entry["drafters"] if each["method"] in heads}
        for bits, repo in entry.get("conversions", {}).items():
            found[repo] = folder / f"{bits}bit"
            if not found[repo].exists():
                mlx_lm.convert(str(original), str(found[repo]), quantize=True, q_bits=int(bits))
    return found


@contextmanager
def serving(arguments):
    """Runs a `serve` command in this process, on a free port. Yields its address, and then interrupts it."""
    sockets, handlers, statuses = [], [], []

    def bind(host, port, bind=server.bind):
        sockets.append(bind("127.0.0.1", 0))
        return sockets[0]

    def serve():
        try:
            run(arguments)
        except SystemExit as ended:
            statuses.append(ended.code)
        finally:
            mx.clear_streams()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(server, "bind", bind)
        patch.setattr(server, "signal", SimpleNamespace(SIGINT=2, signal=lambda _, stop: handlers.append(stop)))
        patch.setattr(mx, "set_cache_limit", lambda limit: None)  # It would outlast the server.
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        while not (handlers and any(each.name == "http" for each in threading.enumerate())):
            assert thread.is_alive(), "The server did not start."
            time.sleep(0.02)
        try:
            yield f"127.0.0.1:{sockets[0].getsockname()[1]}"
        finally:
            handlers[0]()
            thread.join()
    assert statuses == [0]
