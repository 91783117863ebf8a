"""An existing head as the start of a run: opening it, making it trainable, and writing it back in its own layout."""

import json
import re

import mlx.core as mx
import mlx.nn as nn

from ... import _machine
from ..._checkpoint.language_model import LanguageModel
from ..._config import LoadConfig
from ..._drafters.heads import identity
from ..._drafters.heads.head import HeadCheckpoint, Tensors, parameters
from ..._drafters.heads.head_format import HeadFormat
from ..._drafters.loading import stored_head
from ..._drafters.medusa import network as medusa
from ..._drafters.mtp import norms as mtp_norms
from ..._drafters.mtp.network import TRAINED
from ..._drafters.registry import build_head
from ..._errors import MlxspecError, WrongTargetError, log
from ..._model import parts
from ..._model.config import Config
from ..._resolve.route import resolve_drafter
from ..._views import modules, slots
from .ops import trainable
from .students import STUDENTS

# These keep their stored values. Few tokens reach any one row or expert, and a router has to agree with its experts.
FROZEN = re.compile(r"embed_tokens|lm_heads?(\.\d+)?|.*\.mlp\.(switch_mlp|gate|shared_expert_gate)")
COPIES = 5  # Training holds the weights, their gradient and momentum, and the next weights and momentum.
NOT_TRAINED = {
    "assistant": "it attends to the target's KV cache, and only hidden states are stored",
    "eagle": "train has no loss for EAGLE-1 and EAGLE-2",
    "peagle": "train has no loss for its mask rows",
    "dflash2": "train has no loss for its candidate selector",
    "dspark": "train has no loss for its Markov and confidence heads",
}
INSTEAD = f"Start from a head of one of these kinds, or from none: {', '.join(STUDENTS)}."


def find(name: str, method: str | None, config: LoadConfig) -> tuple[HeadFormat, HeadCheckpoint]:
    """Returns the head that `--draft-model` names. Of a whole model, that is its own MTP head."""
    found = stored_head(resolve_drafter(name, config.updated(method="mtp")), "mtp")
    if found is None:
        raise MlxspecError(
            f"{name} is a language model with no MTP head, and only heads are trained. If a conversion dropped its "
            f"head, `mlxspec add-head` fetches it. {INSTEAD}"
        )
    kind, _ = found
    if kind.name not in STUDENTS:
        raise _untrainable(kind, name, NOT_TRAINED[kind.name])
    if method not in (None, kind.name):
        raise MlxspecError(
            f"--method {method} does not fit --draft-model, which is a head of kind {kind.name}. Leave out --method."
        )
    return found


def _untrainable(kind: HeadFormat, name: str, reason: str) -> MlxspecError:
    return MlxspecError(f"The {kind.name} head in {name} cannot be trained: {reason}. {INSTEAD}")


class Start:
    def __init__(self, kind: HeadFormat, stored: HeadCheckpoint, target: LanguageModel) -> None:
        """Checks the head's shapes against the target. That it was made for another target is no error here."""
        made_for = stored.metadata.pop(identity.FINGERPRINT_KEY, None)
        self.kind = kind
        self.stored = stored
        self.target_config = target.config
        self.network = build_head(kind, stored, target)
        self.signature = parts.signature(self.network)
        if reason := _unsupported_attention(self.network):
            raise _untrainable(kind, stored.where, reason)
        # Loading keeps the file's arrays, so each one leads back to its name there.
        by_array = {id(x): name for name, x in stored.tensors.items()}
        self._file_names = {name: by_array.get(id(x), name) for name, x in parameters(self.network).items()}
        _make_trainable(self.network)
        needed = parts.weight_bytes(target.network) + COPIES * sum(x.nbytes for x in trainable(self.network).values())
        if needed > _machine.memory():
            raise MlxspecError(
                f"Training the head in {stored.where} needs {needed / 1e9:.1f} GB with its target, and this machine "
                f"has {_machine.memory() / 1e9:.1f} GB of memory. Start from a smaller head, or from none."
            )
        if made_for and (norm := parts.final_norm(target.network)) is not None:
            try:
                identity.require_same_target(json.loads(made_for), norm, stored.where)
            except WrongTargetError:
                log.info(f"The head in {stored.where} was made for another model of this shape, and is fitted to this.")

    def export(self) -> tuple[Config, Tensors, dict[str, str]]:
        """Returns the config, the tensors and the metadata of the head as it is now."""
        if self.kind.name == "mtp" and self.network.family is not TRAINED:
            # A model's own head may have come from any of its files, so it takes the layout of a head's repository.
            tensors = parameters(self.network)
            config = self.target_config | {"model_type": f"{self.target_config['model_type']}_mtp"}
            return _unquantized(config), tensors, {mtp_norms.MEANS_KEY: json.dumps(mtp_norms.means(tensors))}
        tensors = dict(self.stored.tensors)
        if any(map(medusa.PREFIX.match, tensors)):  # The release includes its base model.
            tensors = {name: x for name, x in tensors.items() if medusa.PREFIX.match(name) or name == "token_map"}
        for name, x in trainable(self.network).items():
            tensors[self._file_names[name]] = x
            if name.endswith(".weight"):
                for part in ("scales", "biases"):
                    tensors.pop(self._file_names[name].removesuffix("weight") + part, None)
        return _unquantized(self.stored.config), tensors, {}


def _unquantized(config: Config) -> Config:
    """A head's quantization is read from its tensors, and the start's may not be the result's."""
    return {key: value for key, value in config.items() if key not in ("quantization", "quantization_config")}


def _unsupported_attention(network: nn.Module) -> str | None:
    if any("embed_q" in module for module in network.modules()):
        return "train cannot unroll latent attention"
    if any("attention_sink_bias" in module for module in network.modules()):
        return "train has no attention sinks"
    return None


def _make_trainable(network: nn.Module) -> None:
    """Freezes the parts that are kept, and turns the others into float32."""
    frozen = [module for path, module in network.named_modules() if FROZEN.fullmatch(path)]
    kept = set(map(id, modules(*frozen)))
    for parent, key in slots(network):
        layer = parent[key]
        if isinstance(layer, nn.QuantizedLinear) and id(layer) not in kept:
            weight = parts.rows(layer, mx.arange(len(layer.weight)))
            linear = parent[key] = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
            linear.weight = weight
            if "bias" in layer:
                linear.bias = layer.bias
    for module in frozen:
        module.freeze()
    network.update(parts.cast(network.trainable_parameters(), mx.float32))
