"""Write the references for the tiny models that see, with transformers' own processors and models.

Run it by hand, in an environment of its own, whenever `tests/support/tiny/seeing.py` changes:

    pip install torch==2.13.0 transformers==5.27.1 pillow "mlx[cpu]==0.32.5"
    python tests/data/reference/make_seeing.py [name ...]

Each `seeing_<name>.npz` describes `seeing.write(name, folder)` and the messages of `seeing.conversation()`.

    prompt  [P]      the prompt's tokens, with the image token for each of an image's rows
    reply   [16]     the greedy reply
    logits  [16, V]  the logits that it was chosen from, each from a pass over everything before it, with no cache
"""

import json
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.gemma4_unified import modeling_gemma4_unified

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support.tiny import seeing  # noqa: E402

REPLY = 16
MARGIN = 2e-3  # between the best two logits, so that rounding cannot change a greedy choice
LOAD = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}


def qwen_inputs(folder, pictures):
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    return dict(inputs), ["<|image_pad|>" * int(grid.prod() // 4) for grid in inputs["image_grid_thw"]]


def gemma_inputs(folder, pictures):
    inputs = dict(transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt"))
    counts = inputs.pop("num_soft_tokens_per_image")
    return inputs, ["<|image>" + "<|image|>" * int(count) + "<image|>" for count in counts]


def unified_inputs(folder, pictures):
    """The 12B's processor needs torchvision, but the function with which it joins patches does not."""
    source = Path(modeling_gemma4_unified.__file__).with_name("image_processing_gemma4_unified.py").read_text()
    scope = {"torch": torch, "math": math}
    exec(source[source.index("def patches_merge") :].partition("\n@auto_docstring")[0], scope)
    inputs, texts = gemma_inputs(folder, pictures)
    merged, places = [], []
    for patches, positions in zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True):
        real = positions[:, 0] >= 0
        joined, corners = scope["patches_merge"](patches[real][None], positions[real][None], int(real.sum()) // 9)
        merged.append(joined[0])
        places.append(corners[0])
    padded = torch.nn.utils.rnn.pad_sequence
    return {"pixel_values": padded(merged, True), "image_position_ids": padded(places, True, -1)}, texts


def smolvlm_inputs(folder, pictures):
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
    text = "<fake_token_around_image><global-img>" + "<image>" * 16 + "<fake_token_around_image>"
    return dict(processor([pictures], return_tensors="pt")), [text] * len(pictures)


INPUTS = {
    "qwen3_5": qwen_inputs,
    "qwen3_5_moe": qwen_inputs,
    "gemma4": gemma_inputs,
    "gemma4_unified": unified_inputs,
    "idefics3": smolvlm_inputs,
}


def reference(folder):
    config = json.loads((folder / "config.json").read_text())
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True, **LOAD)
    assert not report["missing_keys"], report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = seeing.conversation()
    pictures = [part["image"] for message in messages[::2] for part in message["content"] if "image" in part]
    inputs, texts = INPUTS[config["model_type"]](folder, pictures)
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    pieces = rendered.split(tokenizer.convert_ids_to_tokens(seeing.PLACEHOLDER))
    prompt = tokenizer.encode("".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True)))

    reply, logits = [], []
    for _ in range(REPLY):
        ids = torch.tensor([prompt + reply])
        if config["model_type"] != "idefics3":
            inputs["mm_token_type_ids"] = (ids == seeing.PLACEHOLDER).long()
        row = model(ids, use_cache=False, **inputs).logits[0, -1].numpy()
        logits.append(row)
        best, second = np.argsort(row)[::-1][:2]
        assert row[best] - row[second] > MARGIN, "near tie: change the conversation"
        assert best not in (seeing.PLACEHOLDER, config["text_config"]["eos_token_id"]), "change the conversation"
        reply.append(int(best))
    return {"prompt": np.array(prompt, np.int32), "reply": np.array(reply, np.int32), "logits": np.array(logits)}


def main():
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or seeing.MODELS:
        with tempfile.TemporaryDirectory() as root:
            arrays = reference(seeing.write(name, Path(root)))
        np.savez(HERE / f"seeing_{name}.npz", **arrays)
        print(name, len(arrays["prompt"]), arrays["reply"])


if __name__ == "__main__":
    main()
