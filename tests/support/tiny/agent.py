"""A Llama whose next token depends on the last alone, and which so reasons, calls a tool and answers."""

import json
from itertools import pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer

from .checkpoint import write, write_json

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
SCRIPTS = [
    ["<think>", "I should look.", "</think>", "\n\nChecking.", "<tool_call>", CALL, "</tool_call>", "<|im_end|>"],
    ["<|answer|>", "It is ", "sunny.", "<|im_end|>"],
]
TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call.name }} {{ tool_call.arguments.city }}</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if messages[-1].role == 'tool' or enable_thinking is false %}<|answer|>{% else %}<think>{% endif %}{% endif %}"
)
WORDS = list(dict.fromkeys(word for script in SCRIPTS for word in script if word != "<|im_end|>"))
IDS = {"<|im_end|>": 255} | {word: 256 + index for index, word in enumerate(WORDS)}


def write_agent(folder, attention=0):
    """With some `attention`, the rest of the context sways its choices too."""

    def edit(tensors):
        table = tensors["model.embed_tokens.weight"]
        for script in SCRIPTS:
            for word, following in pairwise(script):
                row = table[IDS[word]]
                tensors["lm_head.weight"][IDS[following]] += 4 * row / np.linalg.norm(row)
        mixing = ("o_proj.weight", "down_proj.weight")
        return tensors | {name: attention * x for name, x in tensors.items() if name.endswith(mixing)}

    write("llama", folder, vocab_size=320, edit=edit)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in WORDS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})
    return folder
