"""Write `head_dflash2*.npz` and `head_dspark*.npz` from implementations that share no code with mlxspec.

Run it by hand, in the environment that `make_heads.py` describes, whenever `tests/tiny` changes:

    pip install mlx-lm==0.32.2 && pip install --no-deps mlx-dspark==0.20.3
    python tests/reference/make_block_heads.py [name ...]

Each file describes `block_heads.write(name, folder)` drafting greedily for its tiny target, whose hidden states
come from transformers. It holds `tokens` and `draft_logits` as `make.py` lists them, with -inf for a token that is
no candidate, and for DSpark `confidences` [14, 3].

    dflash2*                   the authors' dflash package
    dspark_gated, dspark_rnn   speculators
    dspark_speculators_gemma   speculators, which must agree with mlx-dspark
    other dspark_*             mlx-dspark

speculators' trainer measures a sliding window from the anchor, and every inference engine from each row. So for a
sliding head in its layout, it must agree with the other implementation only while the text fits the window.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import torch
from dflash import model_mlx as dflash
from loguru import logger
from mlx_dspark.load import load_drafter
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dspark import core as dspark_core

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from make import DEPTH, STARTS, greedy, greedy_text, load, run_target, set_up_libraries, to_mlx  # noqa: E402
from support import tiny  # noqa: E402
from support.tiny import block_heads  # noqa: E402
from support.tiny.block_heads import VOCAB, WIDTH  # noqa: E402


def features(target, tokens):
    """The outputs of layers 0 and 2, which are the inputs of layers 1 and 3, for all tokens but the last."""
    streams = run_target(target, tokens[:-1], output_hidden_states=True).hidden_states
    return torch.cat([streams[1], streams[3]], dim=-1)


def spread(ids, logits):
    whole = np.full(VOCAB, -np.inf, np.float32)
    whole[np.asarray(ids)] = np.asarray(logits)
    return whole


def borrowed(target):
    """The target's embedding, its scale and its output matrix, in the form of an mlx-lm model."""
    embedding = target.get_input_embeddings()
    table = to_mlx(embedding.weight)
    output = to_mlx(target.get_output_embeddings().weight)
    scale = float(getattr(embedding, "embed_scale", 1.0))
    return SimpleNamespace(embed_tokens=lambda ids: table[ids], embed_scale=scale, lm_head=lambda x: x @ output.T)


def dflash2_head(name, folder, target):
    if name == "dflash2_speculators":  # the authors' package reads only its own layout
        own = block_heads.SELECTOR | block_heads.OUTPUT_IDS | {"block_size": 4}
        layout = block_heads.config("dflash2") | block_heads.sliding(12) | {"dflash_config": own}
        folder = block_heads.write(name, folder.parent / "translated", settings=lambda _: layout)
    with mock.patch.object(dflash, "snapshot_download", return_value=folder):
        return dflash.load_draft(name).bind(borrowed(target))


def dflash2_drafts(head, target, tokens):
    block = [tokens[-1]] + [head.config.mask_token_id] * (head.config.block_size - 1)
    rows = []

    def record(scores, temperature):
        rows.append(scores[0, 0])
        return (scores == scores.max()).astype(mx.float32)

    # The package shows its scores only to its sampler, which is made greedy here.
    with mock.patch.object(dflash, "_sampling_probs", record):
        context = to_mlx(features(target, tokens))
        _, candidates, _ = head.propose(mx.array([block]), context, head.make_cache(), 1.0, logits_start=1)
    return {"draft_logits": [spread(candidates[0, row], rows[row]) for row in range(DEPTH)]}


def dspark_head(name, folder, target):
    head, _ = load_drafter(str(folder), quantize=False)
    shared = borrowed(target)
    # speculators trains on the target's table as it is stored, without Gemma's scale.
    head.bind_embed(shared.embed_tokens)
    head.bind_lm_head(shared.lm_head)
    return head


def dspark_drafts(head, target, tokens):
    caches = head.make_ctx_cache()
    head.update_context(to_mlx(features(target, tokens)), 0, caches)
    block = mx.array([[tokens[-1]] + [head.mask_token_id] * (head.block_size - 1)])
    states = head.head_slice(head.backbone(head.embed(block), len(tokens) - 1, caches), DEPTH)[0]
    logits = head.compute_logits(states)
    previous = mx.concatenate([mx.array(tokens[-1:]), head.sample_block(logits, tokens[-1])[:-1]])
    ids = head.to_target_ids(mx.arange(logits.shape[-1]))
    return {
        "draft_logits": [spread(ids, row) for row in logits + head.markov_head.step_bias(previous)],
        "confidences": np.array(mx.sigmoid(head.confidence_logits(states, previous))),
    }


def speculators_head(name, target):
    settings = block_heads.config(name)
    # The library's class defaults to true, but the heads that omit the key reserve row 0, as vLLM takes it.
    settings.setdefault("sample_from_anchor", False)
    settings = SpeculatorModelConfig.from_dict(settings)
    settings.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.registered_model_class_from_config(settings)(settings)
    weights = {key: torch.from_numpy(value) for key, value in block_heads.tensors(name).items()}
    weights.setdefault("embed_tokens.weight", target.get_input_embeddings().weight)
    weights.setdefault("lm_head.weight", target.get_output_embeddings().weight)
    report = head.load_state_dict(weights, strict=False)
    assert not report.unexpected_keys and all(key.startswith("verifier_") for key in report.missing_keys), report
    return head.eval()


def speculators_inputs(head, target, tokens, drafts):
    """A training batch whose loss mask leaves one place to start a block: the last token."""
    ids = torch.tensor([tokens + drafts + [0] * (head.block_size - len(drafts))])
    loss_mask = torch.zeros_like(ids)
    loss_mask[0, len(tokens) - 1] = 1
    return {
        "hidden_states": torch.nn.functional.pad(features(target, tokens), (0, 0, 0, head.block_size + 1)),
        "input_ids": ids,
        "loss_mask": loss_mask,
        "verifier_last_hidden_states": torch.zeros(*ids.shape, WIDTH),
        "document_ids": torch.zeros_like(ids),
        "max_anchors": 1,
    }


def speculators_dspark_drafts(head, target, tokens):
    """The training pass is teacher-forced, so it runs once for each draft token, on the text with those so far."""
    ids = np.flatnonzero(head.t2d) if head.use_draft_vocab else np.arange(VOCAB)
    first = 0 if head.config.sample_from_anchor else 1
    found = {"draft_logits": [], "confidences": []}
    drafts = []
    for row in range(first, first + DEPTH):
        with mock.patch.object(dspark_core, "compute_metrics", return_value=(None, None)) as metrics:
            head(**speculators_inputs(head, target, tokens, drafts))
        logits, _, confidences, *_ = metrics.call_args.args
        found["draft_logits"].append(spread(ids, logits[0, row]))
        found["confidences"].append(float(confidences[0, row].sigmoid()))
        drafts.append(int(found["draft_logits"][-1].argmax()))
    return found


def speculators_dflash2_drafts(head, target, tokens):
    states, logits, *_ = head._backbone_forward(**speculators_inputs(head, target, tokens, []))
    rows = []
    previous = tokens[-1]
    for row in range(1, 1 + DEPTH):
        ids, scores = head.candidate_selector.select(logits[0, row], states[0, row], torch.tensor(previous))
        rows.append(spread(ids, scores))
        previous = int(rows[-1].argmax())
    return {"draft_logits": rows}


def agreeing(first, second, window, tokens):
    found = first(tokens)
    if window is None or len(tokens) + DEPTH <= window:
        for key, value in second(tokens).items():
            np.testing.assert_allclose(found[key], value, atol=1e-3)
        print(f"  two implementations agree after {len(tokens)} tokens")
    return found


def drafter(name, folder, target):
    """A function from tokens[:t + 1] to the arrays for that position."""
    if name in ("dspark_gated", "dspark_rnn"):
        return partial(speculators_dspark_drafts, speculators_head(name, target), target)
    if block_heads.method(name) == "dflash2":
        first = partial(dflash2_drafts, dflash2_head(name, folder, target), target)
        second = speculators_dflash2_drafts
    else:
        first = partial(dspark_drafts, dspark_head(name, folder, target), target)
        second = speculators_dspark_drafts
    if "speculators" not in name:
        return first
    window = block_heads.config(name)["transformer_layer_config"]["sliding_window"]
    return partial(agreeing, first, partial(second, speculators_head(name, target), target), window)


def reference(name, root):
    target = load(block_heads.target(name), tiny.write(block_heads.target(name), root / "target"))
    tokens = greedy_text(target)
    draft = drafter(name, block_heads.write(name, root / "head"), target)
    positions = [draft(tokens[: start + 1]) for start in STARTS]
    arrays = {key: np.array([found[key] for found in positions], np.float32) for key in positions[0]}
    greedy(arrays["draft_logits"])  # refuses a near tie, after which rounding could change the next row
    return {"tokens": np.array(tokens, np.int32), **arrays}


def main():
    set_up_libraries()
    logger.disable("speculators")
    for name in sys.argv[1:] or block_heads.NAMES:
        with tempfile.TemporaryDirectory() as root:
            arrays = reference(name, Path(root))
        np.savez_compressed(HERE / f"head_{name}.npz", **arrays)
        print(name, *arrays)


if __name__ == "__main__":
    main()
