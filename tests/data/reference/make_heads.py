"""Write `head_*.npz` and `torch_*.pt` in this folder from implementations that share no code with mlxspec.

Run it by hand, in an environment of its own, whenever `tests/tiny` changes:

    pip install torch==2.13.0 transformers==5.15.0 "mlx[cpu]==0.32.5" hs-connectors==0.9.0 \\
        aiohttp datasets loguru openai pillow protobuf psutil pydantic-settings requests
    pip install --no-deps speculators==0.9.0 dflash==0.1.0 eagle-llm==1.2.1 medusa-llm==0.1 mlx-vlm==0.8.6
    python tests/reference/make_heads.py [name ...]

Each `head_<name>.npz` describes `heads.write(name, folder)` drafting for
`tiny.write("qwen3", folder, **heads.TARGET)`, in the arrays that `make.py` lists. Drafts are ids of the
target's vocabulary, and tokens outside a reduced vocabulary have the logit -inf.

    eagle               eagle-llm's Model
    eagle3_*            speculators' Eagle3DraftModel, which must agree with mlx-vlm's where that has the
                        head's options
    peagle_*            speculators' PEagleDraftModel
    medusa*             medusa-llm's MedusaModel
    dflash              dflash's DFlashDraftModel
    dflash_speculators  speculators' DFlashDraftModel

Heads in another project's layout are renamed to fit, so how that layout numbers the target's layers is stated
here and not confirmed by the implementation.

`torch_zip.pt` is a small dict that `torch.save` wrote.
"""

import sys
import tempfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
import transformers
from dflash.model import DFlashDraftModel, extract_context_feature
from eagle.model.cnets import Model as EagleModel
from eagle.model.configs import EConfig
from loguru import logger
from medusa.model.medusa_model import MedusaModel, ResBlock
from mlx_vlm.speculative.drafters.eagle3.config import Eagle3Config
from mlx_vlm.speculative.drafters.eagle3.eagle3 import Eagle3DraftModel
from safetensors.torch import load_file, save_file
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.peagle import core as peagle_core

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from make import DEPTH, STARTS, greedy, greedy_text, next_logits, record, run_target, set_up_libraries, to_mlx  # noqa: E402
from support import tiny  # noqa: E402
from support.tiny import heads  # noqa: E402


def stored(name, folder):
    if name in heads.PICKLES:
        return torch.load(folder / heads.PICKLES[name], weights_only=True)
    return load_file(folder / "model.safetensors")


def check_stored(name, root):
    """torch must read back what `heads.write` wrote, in every type."""
    for dtype in ("float32", "float16", "bfloat16"):
        found, wanted = stored(name, heads.write(name, root / dtype, dtype=dtype)), heads.tensors(name)
        assert found.keys() == wanted.keys()
        for key, value in wanted.items():
            value = torch.from_numpy(value)
            value = value.to(getattr(torch, dtype)) if value.is_floating_point() else value
            torch.testing.assert_close(found[key], value, rtol=0, atol=0)


def vocabulary(name):
    """The target's id for each row of the head's output."""
    weights = heads.tensors(name)
    if "d2t" in weights:
        return np.flatnonzero(weights["t2d"])
    return weights.get("token_map", np.arange(heads.VOCAB))


def features(target, tokens, ids, padding=0):
    """The inputs of these layers, side by side. The id past the last layer is the final norm's input."""
    output = run_target(target, tokens[:-1], output_hidden_states=True)
    streams = [*output.hidden_states[:-1], output.residual]
    return torch.nn.functional.pad(torch.cat([streams[j] for j in ids], dim=-1), (0, 0, 0, padding))


def output_head_calls(model, **inputs):
    calls = []
    with model.lm_head.register_forward_hook(lambda _, args, out: calls.append(out[0].numpy())):
        model(document_ids=torch.zeros_like(inputs["input_ids"]), **inputs)
    return calls


def eagle_head(folder):
    settings = EConfig.from_pretrained(folder)
    # transformers 5 fills this in with defaults, which eagle-llm cannot read.
    head = EagleModel(SimpleNamespace(**settings.to_dict() | {"rope_scaling": None}))
    head.load_state_dict(stored("eagle", folder))
    return head.eval()


def eagle_drafts(target, head, tokens):
    hidden, ids, cache, drafts = run_target(target, tokens[:-1]).hidden, tokens[1:], None, []
    for _ in range(DEPTH):
        output, cache = head(hidden, torch.tensor([ids]), past_key_values=cache, use_cache=True)
        hidden = output[:, -1:]
        drafts.append(target.lm_head(hidden)[0, 0].numpy())
        ids = [int(drafts[-1].argmax())]
    return drafts


def speculators_config(name):
    """The head's config in speculators' layout."""
    c = heads.config(name)
    if "speculators_model_type" in c:
        return c
    own = {"draft_vocab_size": c.pop("draft_vocab_size")}
    if name == "peagle_specforge":
        own |= {key: heads.PEAGLE_CONFIG[key] for key in ("mask_token_id", "norm_before_residual")}
    if "eagle_config" in c:
        outputs = c.pop("eagle_config")["eagle_aux_hidden_state_layer_ids"]
        own["eagle_aux_hidden_state_layer_ids"] = [j + 1 for j in outputs]
    return heads.speculators(heads.HEADS[name][0], c, **own)


def speculators_head(name, folder, target_folder):
    """Load the head with speculators, which takes what the file leaves out from the target."""
    weights = {key.replace("midlayer.", "layers.0."): w for key, w in stored(name, folder).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = speculators_config(name)
    settings["speculators_config"]["verifier"]["name_or_path"] = str(target_folder)
    settings = SpeculatorModelConfig.from_dict(settings)
    settings.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=settings, dtype=torch.float32)
    if "embed_tokens.weight" not in weights:
        # speculators borrows the target's only where it finds NaN, and `from_pretrained` can leave zeros.
        head.embed_tokens.weight.fill_(torch.nan)
        head.load_verifier_weights()
        assert head.embed_tokens.weight.std() > 0
    state = head.state_dict()
    assert all(torch.equal(state[key], value) for key, value in weights.items())
    borrowed = {"embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight"}
    assert state.keys() - weights.keys() <= borrowed
    return head.eval()


def eagle3_drafts(target, head, kept, tokens):
    """The training pass is teacher-forced, so it runs once per draft, on the text with the drafts so far."""
    hidden = features(target, tokens, head.target_layer_ids, padding=DEPTH)
    ids, row, drafts = tokens[1:], len(tokens) - 2, []
    for step in range(DEPTH):
        padded = torch.tensor([ids + [0] * (DEPTH - step)])
        calls = output_head_calls(head, hidden_states=hidden, input_ids=padded, ttt_steps=step + 1)
        drafts.append(calls[step][row])
        ids = [*ids, int(kept[drafts[-1].argmax()])]
    return drafts


def checked_eagle3_drafts(target, head, kept, second, tokens):
    drafts, others = eagle3_drafts(target, head, kept, tokens), []
    hidden = to_mlx(features(target, tokens, head.target_layer_ids))
    second.reset(None)
    second.prefill_from_target_hidden(mx.array([tokens[:-1]]), hidden, tokens[-1], record(others))
    second.draft_block(tokens[-1], hidden[:, -1:], None, DEPTH + 1, record(others))
    np.testing.assert_allclose(drafts, others, atol=1e-3)
    return drafts


def mlx_eagle3_head(name, head):
    second = Eagle3DraftModel(Eagle3Config.from_dict(speculators_config(name)))
    second.load_weights(list(second.sanitize({k: to_mlx(w) for k, w in head.state_dict().items()}).items()))
    return second


def peagle_drafts(target, head, tokens):
    """Training samples its chains of mask rows at random. Here there is one, after the last real row."""
    rows = len(tokens) - 1
    anchors = torch.tensor([*range(rows), *[rows - 1] * (DEPTH - 1)])
    depths = torch.tensor([*[0] * rows, *range(1, DEPTH)])
    with (
        mock.patch.object(peagle_core, "generate_cod_sample_indices", return_value=(anchors, depths)),
        mock.patch.object(peagle_core, "compute_metrics", return_value=(None, None)),
    ):
        (logits,) = output_head_calls(
            head,
            hidden_states=features(target, tokens, head.target_layer_ids, padding=DEPTH),
            input_ids=torch.tensor([tokens[1:] + [0] * DEPTH]),
            verifier_last_hidden_states=torch.zeros(1, rows + DEPTH, heads.WIDTH),
        )
    return logits[-DEPTH:]


def speculators_dflash_drafts(target, head, tokens):
    """The loss mask leaves the training pass one place to start a block: the last token."""
    ids = torch.tensor([tokens + [0] * head.block_size])
    loss_mask = torch.zeros_like(ids)
    loss_mask[0, len(tokens) - 1] = 1
    _, logits, *_ = head._backbone_forward(
        hidden_states=features(target, tokens, head.target_layer_ids, padding=head.block_size + 1),
        input_ids=ids,
        loss_mask=loss_mask,
        verifier_last_hidden_states=torch.zeros(*ids.shape, heads.WIDTH),
        document_ids=torch.zeros_like(ids),
        max_anchors=1,
    )
    return logits[0, 1:].numpy()


def dflash_drafts(target, head, tokens):
    streams = run_target(target, tokens[:-1], output_hidden_states=True).hidden_states
    block = [tokens[-1], *[head.mask_token_id] * (head.block_size - 1)]
    output = head(
        position_ids=torch.arange(len(tokens) - 1 + len(block))[None],
        noise_embedding=target.get_input_embeddings()(torch.tensor([block])),
        target_hidden=extract_context_feature(streams, head.target_layer_ids),
    )
    return head.compute_logits(output[0, 1:], target.lm_head).numpy()


def medusa_head(name, folder, target, target_folder):
    weights, depth = stored(name, folder), heads.config(name).get("num_hidden_layers", 1)
    head = MedusaModel(target, DEPTH, depth, str(target_folder))
    if name == "medusa_vllm":
        renamed = {}
        for k, blocks in enumerate(head.medusa_head):
            # MedusaModel ties the blocks of a head, gives them a bias and scores the whole vocabulary.
            for j in range(depth):
                blocks[j] = ResBlock(heads.WIDTH)
                renamed[f"{k}.{j}.linear.weight"] = weights[f"blocks.{k}.layers.{j}.weight"]
                renamed[f"{k}.{j}.linear.bias"] = torch.zeros(heads.WIDTH)
            blocks[depth] = torch.nn.Linear(heads.WIDTH, len(weights["token_map"]), bias=False)
            renamed[f"{k}.{depth}.weight"] = weights[f"lm_heads.{k}.weight"]
        weights = renamed
    head.medusa_head.load_state_dict(weights)
    return head.eval()


def medusa_drafts(head, tokens):
    return head(torch.tensor([tokens[:-1]]))[:, 0, -1].numpy()


def drafter(name, folder, target, target_folder):
    """A function from tokens[:t + 1] to the logits of each draft, over the head's own vocabulary."""
    method = heads.HEADS[name][0]
    if method == "eagle":
        return partial(eagle_drafts, target, eagle_head(folder))
    if method == "medusa":
        return partial(medusa_drafts, medusa_head(name, folder, target, target_folder))
    if name == "dflash":
        head, report = DFlashDraftModel.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        return partial(dflash_drafts, target, head.eval())
    head = speculators_head(name, folder, target_folder)
    if method == "dflash":
        return partial(speculators_dflash_drafts, target, head)
    if method == "peagle":
        return partial(peagle_drafts, target, head)
    if head.config.fc_norm or head.config.norm_output:
        return partial(eagle3_drafts, target, head, vocabulary(name))
    return partial(checked_eagle3_drafts, target, head, vocabulary(name), mlx_eagle3_head(name, head))


def reference(name, root):
    target_folder = tiny.write(heads.HEADS[name][1], root / "target", **heads.TARGET)
    target = transformers.Qwen3ForCausalLM.from_pretrained(
        target_folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    tokens = greedy_text(target)
    assert target.config.eos_token_id not in tokens, "end of text: choose another PROMPT"

    draft = drafter(name, heads.write(name, root / "drafter"), target, target_folder)
    logits = np.full((len(STARTS), DEPTH, heads.VOCAB), -np.inf, np.float32)
    logits[..., vocabulary(name)] = [draft(tokens[: t + 1]) for t in STARTS]
    return {
        "tokens": np.array(tokens, np.int32),
        "target_logits": next_logits(target, tokens),
        "draft_tokens": greedy(logits),
        "draft_logits": logits,
    }


def write_torch_samples():
    matrix = torch.arange(6, dtype=torch.float32).reshape(2, 3)
    sample = OrderedDict(
        a=matrix,
        b=matrix.T,
        c=torch.arange(8, dtype=torch.bfloat16)[2:5],
        d=torch.arange(3),
        e=torch.tensor([True, False]),
        f=torch.nn.Parameter(torch.arange(2, dtype=torch.float16)),
    )
    torch.save(sample, HERE / "torch_zip.pt")


def main():
    set_up_libraries()
    logger.disable("speculators")
    if not sys.argv[1:]:
        write_torch_samples()
    for name in sys.argv[1:] or heads.HEADS:
        with tempfile.TemporaryDirectory() as root:
            check_stored(name, Path(root))
            arrays = reference(name, Path(root))
        np.savez(HERE / f"head_{name}.npz", **arrays)
        print(name, *arrays)


if __name__ == "__main__":
    main()
