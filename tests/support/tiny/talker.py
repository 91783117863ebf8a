"""A Llama whose next token depends on the last alone. A word in the last message chooses which script it says."""

import json
from itertools import pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer

from .agent import CALL
from .checkpoint import write, write_json

END = "<|im_end|>"
CONTEXT = 4096
CODE = "def add(a, b):\n    return a + b"
SHIPS = (
    " Alfa Bravo Charlie Delta Echo Foxtrot Golf Hotel India Juliett Kilo Lima Mike November Oscar Papa Quebec Romeo"
    " Sierra Tango Uniform Victor Whiskey Yankee Zulu"
)
TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content }}"
    "{% for call in message.tool_calls %}{% set tool_call = call.function %}"
    "<tool_call>{{ tool_call.name }} {{ tool_call.arguments.city }}</tool_call>{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% set last = messages[-1] %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if last.role == 'tool' %}<|result|>{% elif tools %}<think>"
    "{% elif 'markdown' in last.content %}<|markdown|>{% elif 'hostile' in last.content %}<|hostile|>"
    "{% elif 'ships' in last.content %}<|ships|>{% elif 'forever' in last.content %}<|forever|>"
    "{% else %}<|hello|>{% endif %}{% endif %}"
)


def hostile_text(address):
    """It would load something from `address`, or run, if it were taken for HTML."""
    return (
        f'<img src="{address}/a" onerror="window.ran=1"><script>window.ran=1</script> ![cat]({address}/b) '
        f"[run](javascript:window.ran=1) $\\href{{{address}/c}}{{x}}$"
    )


def scripts(address):
    markdown = [
        "# Ti",
        "tle\n\nSome **bo",
        "ld** text.\n\n``",
        "`python\n" + CODE[:9],
        CODE[9:],
        "\n```\n\n| x | y |\n",
    ]
    markdown += ["|---|---|\n| 1 | 2 |\n\n1", ". First\n\n2", ". Second, \\(x^2\\)"]
    return [
        ["<|hello|>", "Hello", " there.", END],
        ["<think>", "I should look.", "</think>", "\n\nChecking.", "<tool_call>", CALL, "</tool_call>", END],
        ["<|result|>", "It is ", "sunny.", END],
        ["<|markdown|>", *markdown, END],
        ["<|hostile|>", hostile_text(address), END],
        ["<|ships|>", *(f" {name}" for name in SHIPS.split()), END],
        ["<|forever|>", " tick", " tock", " tick"],
    ]


def write_talker(folder, address="http://127.0.0.1:9"):
    words = list(dict.fromkeys(word for script in scripts(address) for word in script if word != END))
    ids = {END: 255} | {word: 256 + index for index, word in enumerate(words)}

    def edit(tensors):
        table = tensors["model.embed_tokens.weight"]
        for script in scripts(address):
            for word, following in pairwise(script):
                row = table[ids[word]]
                tensors["lm_head.weight"][ids[following]] += 4 * row / np.linalg.norm(row)
        mixing = ("o_proj.weight", "down_proj.weight")
        return tensors | {name: 0 * x for name, x in tensors.items() if name.endswith(mixing)}

    write("llama", folder, vocab_size=320, max_position_embeddings=CONTEXT, edit=edit)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": TEMPLATE})
    return folder
