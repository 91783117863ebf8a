"""Write the reference arrays in this folder from implementations that share no code with mlxspec.

Run it by hand, in an environment of its own, whenever `tests/tiny` changes:

    pip install torch==2.13.0 transformers==5.27.1 "mlx[cpu]==0.32.5" mlx-vlm==0.8.6
    python tests/reference/make.py [name ...]

Each `<name>.npz` describes `tiny.write(name, folder)`: seed 0, float32.

    tokens         [22]        a 6-token prompt, then the target's greedy continuation (transformers)
    target_logits  [V]         the target's logits after all 22 tokens
    draft_tokens   [14, 3]     row t - 6: the greedy drafts once the target has processed tokens[:t] and
                               chosen tokens[t]; each t starts afresh from the target's hidden states
    draft_logits   [14, 3, V]  the logits that those drafts were chosen from

Where engines disagree about a head, the draft arrays come a second time with a suffix:

    Qwen           mlx-vlm's Qwen3_5MTPDraftModel
    DeepSeek, GLM  transformers' MtpModel, with the output of `shared_head.norm` fed back
      _prenorm     the input of that norm fed back, and row 0's embedding zeroed
    MiMo           transformers' MtpModel with the hidden state first and row 0's embedding zeroed, reading
                   the output of the target's final norm
      _residual    reading the input of that norm
    assistants     transformers' Gemma4AssistantForCausalLM with its query at position t - 1, which must
                   agree with mlx-vlm's Gemma4AssistantDraftModel
      _next_position  with its query at position t, as in transformers' own generation loop

The ordered assistant gives every token that it does not score its lowest score minus one.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_vlm.speculative.drafters import load_drafter
from transformers.modeling_layers import MtpModel

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support import tiny  # noqa: E402

PROMPT = list(b"Hello ")
LENGTH, STARTS, DEPTH = 22, range(6, 20), 3
MARGIN = 1e-3  # between the best two logits, so that rounding cannot change a greedy choice
LOAD = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
TEXT_CLASSES = {
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "mimo": "Qwen2ForCausalLM",
    "gemma4_assistant": "Gemma4AssistantForCausalLM",
}


def load(name, folder):
    model_class = getattr(transformers, TEXT_CLASSES[tiny.config(name)["model_type"]])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **LOAD)
    assert not report["missing_keys"], report
    return model.eval()


def greedy(logits):
    """The best token of each row, which must be clearly the best."""
    ranked = np.sort(logits, axis=-1)
    assert (ranked[..., -1] - ranked[..., -2]).min() > MARGIN, "near tie: choose another PROMPT"
    return np.argmax(logits, axis=-1).astype(np.int32)


def run_target(target, tokens, **options):
    """The target's output, with the input and the output of its final norm as `residual` and `hidden`."""
    seen = {}
    norm = target.get_decoder().norm
    with norm.register_forward_hook(lambda _, args, out: seen.update(residual=args[0], hidden=out)):
        output = target(torch.tensor([tokens]), use_cache=False, **options)
    return SimpleNamespace(**output, **seen)


def next_logits(target, tokens):
    return run_target(target, tokens).logits[0, -1].numpy()


def greedy_text(target):
    """PROMPT and the target's greedy continuation, LENGTH tokens in all."""
    tokens = list(PROMPT)
    while len(tokens) < LENGTH:
        tokens.append(int(greedy(next_logits(target, tokens))))
    return tokens


def to_mlx(tensor):
    return mx.array(tensor.detach().numpy())


def record(drafts):
    """A greedy sampler for mlx-vlm that keeps the logits it is given."""

    def sampler(logits):
        drafts.append(np.array(logits[0, -1]))
        return mx.argmax(logits, axis=-1)

    return sampler


def mlx_target(target):
    """What an mlx-vlm drafter borrows from its target, served by the transformers model."""
    embed, head = target.get_input_embeddings(), target.get_output_embeddings()
    return SimpleNamespace(
        embed_tokens=lambda ids: to_mlx(embed(torch.tensor(ids.tolist()))),
        lm_head=lambda hidden: to_mlx(head(torch.from_numpy(np.array(hidden)))),
    )


def qwen_drafts(target, head, tokens):
    hidden, drafts = to_mlx(run_target(target, tokens[:-1]).hidden), []
    head.reset(mlx_target(target))
    head.prefill_from_target_hidden(mx.array([tokens[:-1]]), hidden, tokens[-1], record(drafts))
    head.draft_block(tokens[-1], hidden[:, -1:], None, DEPTH + 1, record(drafts))
    return drafts


def chained_drafts(target, head, tokens, feature="hidden", feed_prenorm=False, zero_first=False):
    """Drive an MtpModel without a cache: each step runs all rows again, with the self-fed ones appended."""
    features = getattr(run_target(target, tokens[:-1]), feature)
    ids, drafts, seen = tokens[1:], [], {}
    with head.layers[0].post_norm.register_forward_pre_hook(lambda _, args: seen.update(prenorm=args[0])):
        for _ in range(DEPTH):
            embeddings = head.embed_tokens(torch.tensor([ids]))
            if zero_first:
                embeddings[:, 0] = 0
            output = head.forward_layer(0, features, torch.arange(len(ids))[None], None, inputs_embeds=embeddings)
            drafts.append(head.shared_head(output)[0, -1].numpy())
            ids = [*ids, int(drafts[-1].argmax())]
            features = torch.cat([features, (seen["prenorm"] if feed_prenorm else output)[:, -1:]], dim=1)
    return drafts


def deepseek_head(target):
    # transformers finds the head by this pattern, which names the published models' layer numbers.
    target._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{target.config.num_hidden_layers}\..*"]
    return MtpModel.from_pretrained(target).eval()


def mimo_head(target):
    target.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"], "mtp_hidden_states_first": True})
    head = MtpModel(target, 1).eval()
    prefix = "model.mtp_layers.0."
    renamed = {
        "token_layernorm.weight": "enorm.weight",
        "hidden_layernorm.weight": "hnorm.weight",
        "input_proj.weight": "eh_proj.weight",
        "final_layernorm.weight": "post_norm.weight",
    }
    stored = {key.removeprefix(prefix): w for key, w in tiny.tensors("mimo").items() if key.startswith(prefix)}
    head.layers[0].load_state_dict(
        {renamed.get(key, f"mtp_block.{key}"): torch.from_numpy(w) for key, w in stored.items()}
    )
    return head


def assistant_inputs(target, tokens):
    """The last hidden state, and the shared keys and values of every position."""
    output = run_target(target, tokens[:-1], return_shared_kv_states=True)
    shared = {kind: output.shared_kv_states[kind] for kind in ("sliding_attention", "full_attention")}
    return output.hidden[:, -1:], shared


def assistant_drafts(target, assistant, tokens, shift=0):
    hidden, shared = assistant_inputs(target, tokens)
    # Given more than a window of keys, transformers attends to one too many.
    window = target.config.text_config.sliding_window
    shared["sliding_attention"] = tuple(part[:, :, -window:] for part in shared["sliding_attention"])
    position, token, drafts = torch.tensor([[len(tokens) - 2 + shift]]), torch.tensor([tokens[-1:]]), []
    for _ in range(DEPTH):
        inputs = torch.cat([target.get_input_embeddings()(token), hidden], dim=-1)
        output = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        hidden, token = output.last_hidden_state, output.logits.argmax(dim=-1)
        drafts.append(output.logits[0, -1].numpy())
    return drafts


def checked_assistant_drafts(target, assistant, second, tokens):
    drafts, others = assistant_drafts(target, assistant, tokens), []
    hidden, shared = assistant_inputs(target, tokens)
    second.reset(mlx_target(target))
    # mlx-vlm gets every key: given only the last window of a longer text, it masks the oldest.
    shared = {kind: tuple(map(to_mlx, parts)) for kind, parts in shared.items()}
    second.set_shared_kv(shared, len(tokens) - 1, position=len(tokens) - 2)
    second.draft_block(tokens[-1], to_mlx(hidden), None, DEPTH + 1, record(others))
    np.testing.assert_allclose(drafts, others, atol=1e-3)
    return drafts


def drafters(name, target, folder):
    """Suffix -> a function from tokens[:t + 1] to the logits of each draft."""
    if name in tiny.ASSISTANTS:
        assistant, second = load(name, folder), load_drafter(str(folder))[0]
        return {
            "": partial(checked_assistant_drafts, target, assistant, second),
            "_next_position": partial(assistant_drafts, target, assistant, shift=1),
        }
    if name not in tiny.MTP:
        return {}
    if name.startswith("qwen"):
        return {"": partial(qwen_drafts, target, load_drafter(str(folder))[0])}
    if name == "mimo":
        run = partial(chained_drafts, target, mimo_head(target), zero_first=True)
        return {"": run, "_residual": partial(run, feature="residual")}
    run = partial(chained_drafts, target, deepseek_head(target))
    return {"": run, "_prenorm": partial(run, feed_prenorm=True, zero_first=True)}


def reference(name, root):
    target_name = tiny.ASSISTANTS.get(name, name)
    target = load(target_name, tiny.write(target_name, root / "target"))
    tokens = greedy_text(target)
    assert tiny.config(target_name)["eos_token_id"] not in tokens, "end of text: choose another PROMPT"

    arrays = {"tokens": np.array(tokens, np.int32), "target_logits": next_logits(target, tokens)}
    for suffix, draft in drafters(name, target, tiny.write(name, root / "drafter")).items():
        logits = np.array([draft(tokens[: t + 1]) for t in STARTS], np.float32)
        arrays |= {f"draft_tokens{suffix}": greedy(logits), f"draft_logits{suffix}": logits}
    return arrays


def set_up_libraries():
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def main():
    set_up_libraries()
    for name in sys.argv[1:] or (*tiny.MTP, *tiny.ASSISTANTS, "gemma4_moe"):
        with tempfile.TemporaryDirectory() as root:
            arrays = reference(name, Path(root))
        np.savez(HERE / f"{name}.npz", **arrays)
        print(name, *arrays)


if __name__ == "__main__":
    main()
