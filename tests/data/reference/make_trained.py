"""Train a tiny Qwen3.5 and its MTP head on a synthetic language, in PyTorch, and store them as trained.npz.

    pip install torch==2.13.0 transformers==5.27.1 "mlx[cpu]==0.32.5"
    python tests/reference/make_trained.py

Each letter is a fixed function of the two before it, so the head needs both of its inputs: the hidden state
for one letter and the embedding for the other.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from support import tiny  # noqa: E402
from support.tiny import language  # noqa: E402

STEPS, BATCH, LENGTH, DEPTH = 500, 12, 32, 3


class Head(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = torch.nn.ModuleList(
            [qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))]
        )
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, qwen.Qwen3_5RMSNorm(config.hidden_size, config.rms_norm_eps))

    def forward(self, embedded, hidden, rotary):
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        rows = x.shape[1]
        turns = rotary(x, torch.arange(rows).expand(3, len(x), rows))
        return self.norm(self.layers[0](x, turns, attention_mask=torch.full((rows, rows), -1e9).triu(1)))


def main():
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.from_pretrained(tiny.write("qwen3_5", folder, **language.SIZES)).text_config
    config._attn_implementation = "eager"
    target, head = transformers.Qwen3_5ForCausalLM(config), Head(config)
    optimizer = torch.optim.AdamW([*target.parameters(), *head.parameters()], 5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        tokens = torch.tensor([language.text(*rng.choice(language.LETTERS, 2), LENGTH) for _ in range(BATCH)])
        hidden, losses = target.model(tokens, use_cache=False).last_hidden_state, []
        for ahead in range(1, DEPTH + 2):
            logits = target.lm_head(hidden[:, 1 : LENGTH - ahead])
            losses.append(cross_entropy(logits.flatten(0, 1), tokens[:, 1 + ahead :].flatten()))
            embedded = target.model.embed_tokens(tokens[:, ahead:])
            hidden = head(embedded, hidden[:, : LENGTH - ahead], target.model.rotary_emb)
        optimizer.zero_grad()
        sum(losses).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 99:
            print(step + 1, [round(loss.item(), 3) for loss in losses])

    tensors = {name.replace("model.", "model.language_model.", 1): x for name, x in target.state_dict().items()}
    tensors |= {f"mtp.{name}": x for name, x in head.state_dict().items()}
    np.savez_compressed(HERE / "trained.npz", **{name: x.numpy().astype(np.float16) for name, x in tensors.items()})


if __name__ == "__main__":
    main()
