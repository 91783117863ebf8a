"""A scripted model for coding agents, whose long prompts need a tokenizer with merges and a long context.

Its next token depends on the last alone, so its template chooses the reply. With tools it reasons and makes one call.
After a tool's result it says whether that held the proof, or calls again if it held `AGAIN`. Without tools it writes a
file, as aider asks. Once there is a tool's result it writes a summary when asked to, and it notices one in its prompt.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from . import seeing
from .checkpoint import write, write_json

CONTEXT = 65_536
COMMAND = "echo proof-$((6*7))"
PROOF = "proof-42"
AGAIN = "call-again"
SUCCESS = "The tool gave its proof."
FAILURE = "The tool gave no proof."
SUMMARY = "Summary: the tool printed a great deal."
COMPACTED = "The history was compacted."
FILE_EDIT = "hello.txt\n```\nHello from the script.\n```\n"
TEMPLATE = """
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
    {%- for call in message.tool_calls %}{% set tool_call = call.function -%}
        <tool_call>{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}</tool_call>
    {%- endfor %}<|im_end|>
{% endfor %}
{%- set last = messages[-1] %}
{%- set history = messages | map(attribute="content") | join %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if "the tool printed a great deal" in history %}<|compacted|>
    {%- elif last.role == "user" and "summar" in last.content and "AGAIN" in history %}<|summarize|>
    {%- elif last.role == "tool" and "AGAIN" in last.content %}<think>
    {%- elif last.role == "tool" and "PROOF" in last.content %}<|proved|>
    {%- elif last.role == "tool" %}<|unproved|>
    {%- elif tools %}<think>
    {%- else %}<|edit|>
    {%- endif %}
{%- endif %}"""


def write_coder(folder, corpus, name, arguments, proof=PROOF, finishes_call=True):
    """`corpus` is text like the prompts that it will get. `name` and `arguments` are the call that it makes."""
    call = json.dumps({"name": name, "arguments": arguments})
    # An unfinished call lacks only its closing braces, so a client that mended its JSON would run it.
    ending = [" }}", "</tool_call>"] if finishes_call else []
    scripts = [
        ["<think>", "I should run it.", "</think>", "\n\nRunning it.", "<tool_call>", call.removesuffix("}}"), *ending],
        ["<|proved|>", SUCCESS],
        ["<|unproved|>", FAILURE],
        ["<|edit|>", FILE_EDIT],
        ["<|summarize|>", SUMMARY],
        ["<|compacted|>", COMPACTED],
    ]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for script in scripts for word in script])
    end = tokenizer.token_to_id("<|im_end|>")

    def edit(tensors):
        table = tensors["model.embed_tokens.weight"]
        for script in scripts:
            for token, following in pairwise([*map(tokenizer.token_to_id, script), end]):
                tensors["lm_head.weight"][following] += 4 * table[token] / np.linalg.norm(table[token])
        silent = {key: 0 * x for key, x in tensors.items() if key.endswith(("o_proj.weight", "down_proj.weight"))}
        return tensors | silent

    sizes = {"vocab_size": 2048, "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": CONTEXT}
    write("llama", folder, edit=edit, eos_token_id=end, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("AGAIN", AGAIN).replace("PROOF", proof)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", settings)
    return folder


def give_sight(folder):
    """Make a coder a SmolVLM, for which a tool's result holds the proof only if it attends to an image's embeddings."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(seeing.SIGLIP_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    parts = "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    content = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    template = settings["chat_template"].replace("{{ message.content }}", content)
    # opencode sends a result's image in a message of the user's.
    template = template.replace('last.role == "tool" %}', 'last.role == "tool" or last.content is not string %}')
    write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    text_config = json.loads((folder / "config.json").read_text())
    write_json(
        folder / "config.json", seeing.MODELS["smolvlm"][-1] | {"model_type": "idefics3", "text_config": text_config}
    )
    write_json(folder / "preprocessor_config.json", seeing.SIGLIP_PROCESSOR)

    # Only an image has anything in the last channel. Attention is even, and carries that channel to every later row.
    tensors = load_file(folder / "model.safetensors") | seeing.tower_tensors("smolvlm")
    tensors["model.embed_tokens.weight"][:, -1] = tensors["lm_head.weight"][:, -1] = 0
    tensors["model.vision_model.post_layernorm.bias"][:] = 10
    tensors["model.connector.modality_projection.proj.weight"][-1] = 1
    attention = {name: tensors[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qvo"}
    attention["q"][:] = attention["v"][:] = 0
    attention["v"][0, -1] = 1
    attention["o"][-1, 0] = 100
    success, failure = map(tokenizer.token_to_id, (SUCCESS, FAILURE))
    tensors["lm_head.weight"][success] = 0.99 * tensors["lm_head.weight"][failure]
    tensors["lm_head.weight"][success, -1] = 3
    save_file(tensors, folder / "model.safetensors")
    return folder
