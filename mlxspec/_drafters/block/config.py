"""The config of a block head (DFlash, DFlash 2 or DSpark), from any of the layouts that publishers use."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from mlx_lm.models.rope_utils import initialize_rope
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from ..._errors import MlxspecError, WrongTargetError, brief
from ..._model.config import Config, flat_config
from ..heads import window as head_window
from ..heads.head import OTHER_MODEL
from ..heads.layers import TargetShape

SLIDING = "sliding_attention"
FULL = "full_attention"
MAX_BLOCK = 64


class BlockConfig(BaseModel):
    """The keys as config.json spells them, with the nested ones lifted to the top."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # These three are decided by the tensors and the layout. They are not keys of the file.
    kind: Literal["dflash", "dflash2", "dspark"]
    gemma_layers: bool
    speculators: bool

    model_type: str = "qwen3"
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    num_hidden_layers: Annotated[int, Field(ge=1, le=256)] = 1
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_mode: Literal["gqa", "mha"] = "gqa"
    attention_sink_bias: bool = False
    enable_qwen35_gated_q_proj: bool = False
    attention_k_eq_v: bool = True  # This and the next two apply only to Gemma's layers.
    global_head_dim: PositiveInt | None = None
    num_global_key_value_heads: PositiveInt | None = None

    max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_is_neox_style: bool = True

    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    sliding_window: NonNegativeInt | None = None
    swa_window_size: NonNegativeInt | None = None
    use_swa: bool = False
    attention_window: int | None = None  # This is for the layers that do not slide. `read` fills it in.
    is_causal: bool | None = None
    causal: bool | None = None
    dflash_query_causal: bool | None = None
    draft_block_causal: bool | None = None
    sliding_window_non_causal: bool | None = None

    block_size: Annotated[int, Field(ge=2, le=MAX_BLOCK)] = 8
    mask_token_id: NonNegativeInt
    target_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    num_target_layers: PositiveInt | None = None
    sample_from_anchor: bool | None = None
    shift_label: bool | None = None
    dspark_bonus_anchor: bool | None = None
    speculative_tokens: int | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: Annotated[float, Field(ge=0)] | None = None

    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16

    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True
    log_snr_conditioning: Literal[False] = False

    @property
    def taps(self) -> list[int]:
        """The target's layers whose inputs the head reads. Only the speculators library counts them that way."""
        return self.aux_hidden_state_layer_ids or [index + 1 for index in self.target_layer_ids or []]

    @property
    def taps_key(self) -> str:
        return "aux_hidden_state_layer_ids" if self.aux_hidden_state_layer_ids else "target_layer_ids"

    @property
    def first_row(self) -> int:
        """The row that predicts the first draft token: 0 if the anchor's own row does, and otherwise 1."""
        for from_anchor in (self.sample_from_anchor, self.shift_label):
            if from_anchor is not None:
                return 0 if from_anchor else 1
        if self.dspark_bonus_anchor is not None:
            return 1 if self.dspark_bonus_anchor else 0
        if self.kind != "dspark":
            return 1
        if self.speculators:
            return 0 if self.speculative_tokens == self.block_size else 1
        return 0

    @property
    def output_rows(self) -> int:
        return self.draft_vocab_size or self.vocab_size

    @property
    def qwen3_5_layers(self) -> bool:
        """Whether RoPE is partial. Other heads carry `partial_rotary_factor` only as a copy of their target's."""
        return self.kind == "dspark" and (self.model_type == "qwen3_5" or self.enable_qwen35_gated_q_proj)

    def layer_type(self, index: int) -> str:
        return self.layer_types[index] if self.layer_types else FULL

    def slides(self, index: int) -> bool:
        if self.use_swa and SLIDING not in (self.layer_types or []):
            return True
        return self.layer_type(index) == SLIDING

    def window(self, index: int) -> int | None:
        """A query sees the keys that are less than this many positions back."""
        if self.slides(index):
            return self.swa_window_size or self.sliding_window
        return self.attention_window

    def block_is_causal(self, index: int) -> bool:
        for stated in (self.is_causal, self.causal, self.dflash_query_causal, self.draft_block_causal):
            if stated is not None:
                return stated
        if self.layer_type(index) != SLIDING:  # vLLM does not take `use_swa` alone to mean causal.
            return False
        if self.sliding_window_non_causal is not None:
            return not self.sliding_window_non_causal
        return not (self.speculators and self.kind == "dflash2")

    def rope(self, index: int) -> dict[str, Any]:
        """A layer's RoPE settings, with `rope_theta` among them."""
        settings = self.rope_scaling or self.rope_parameters or {}
        if SLIDING in settings or FULL in settings:  # The speculators library reads only the sliding entry.
            settings = settings[SLIDING if self.speculators else self.layer_type(index)]
            return {"rope_theta": self.rope_theta or 10000, **settings}
        theta = self.rope_theta or (self.rope_parameters or {}).get("rope_theta", 10000)
        return {**settings, "rope_theta": theta}


# No tensor's shape shows that one of these has the wrong value, so a default would be a silent guess.
REQUIRED = {"dflash": [], "dflash2": ["block_size", "selector_top_k"], "dspark": ["block_size"]}
# The authors of DFlash 2 always write its sizes. The speculators library has defaults for them.
DFLASH2_SIZES = ["conv_kernel_size", "conv_group_size", "selector_rank"]


def read(kind: str, config: Config, names: Collection[str], where: str) -> BlockConfig:
    """Check a head's config.json. `names` are those of its tensors."""
    for key in ("dflash_config", "transformer_layer_config", "speculators_config"):
        if not isinstance(config.get(key) or {}, dict):
            raise bad_key(where, key, "is not an object")
    keys = {key: value for key, value in flat_config(config).items() if value is not None}
    speculators = "speculators_model_type" in config
    required = REQUIRED[kind] + (DFLASH2_SIZES if kind == "dflash2" and not speculators else [])
    for key in required:
        if key not in keys:
            raise bad_key(where, key, "is missing")

    has_confidence = any(name.startswith("confidence_head.") for name in names)
    keys.setdefault("enable_confidence_head", keys.get("use_confidence_head", has_confidence))
    proposals = (config.get("speculators_config") or {}).get("proposal_methods") or [{}]
    layout = {
        "kind": kind,
        "speculators": speculators,
        "gemma_layers": any("feedforward_layernorm" in name for name in names),
        "speculative_tokens": proposals[0].get("speculative_tokens"),
    }
    try:
        found = BlockConfig.model_validate(keys | layout)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is missing" if first["type"] == "missing" else f"is {first['input']!r} ({first['msg'].lower()})"
        raise bad_key(where, str(first["loc"][0]), problem) from error
    _require_consistent(found, where)
    return found.model_copy(update={head_window.KEY: head_window.choose(keys, _published_window(found))})


def _published_window(config: BlockConfig) -> int | None:
    """A DFlash head with some sliding layers is a later one, whose other layers were trained to see far."""
    if config.kind == "dspark":
        return head_window.DSPARK_WINDOW
    return None if any(map(config.slides, range(config.num_hidden_layers))) else head_window.DFLASH_WINDOW


def bad_key(where: str, key: str, problem: str) -> MlxspecError:
    return MlxspecError(
        f"The draft head in {where}: config key {key} {problem}. Fix its config.json, or use another head."
    )


def _require_consistent(config: BlockConfig, where: str) -> None:
    layers = config.num_hidden_layers
    if not config.taps:
        raise bad_key(where, "aux_hidden_state_layer_ids" if config.speculators else "target_layer_ids", "is missing")
    if config.layer_types and len(config.layer_types) < layers:
        raise bad_key(where, "layer_types", f"lists {len(config.layer_types)} layers, and the head has {layers}")
    if any(config.slides(index) and not config.window(index) for index in range(layers)):
        raise bad_key(where, "sliding_window", "is missing, though a layer slides")
    if config.mask_token_id >= config.vocab_size:
        raise bad_key(where, "mask_token_id", f"is {config.mask_token_id}, past the {config.vocab_size} tokens")
    for index in range(layers):
        try:
            settings = config.rope(index)
            size = config.head_dim or config.hidden_size // config.num_attention_heads
            initialize_rope(size, settings["rope_theta"], False, settings, config.max_position_embeddings)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            key = "rope_scaling" if config.rope_scaling else "rope_parameters"
            raise bad_key(where, key, f"cannot be used ({brief(error)})") from error
    if config.kind == "dflash2":
        if config.hidden_size % config.conv_group_size:
            raise bad_key(where, "conv_group_size", f"does not divide the hidden size, {config.hidden_size}")
        if config.selector_top_k > config.output_rows:
            raise bad_key(where, "selector_top_k", "is larger than the vocabulary")


def require_fit(config: BlockConfig, target: TargetShape, where: str) -> None:
    """Refuse a head whose config describes another target."""
    sizes = [
        ("hidden_size", config.hidden_size, target.width, "channels"),
        ("num_target_layers", config.num_target_layers or target.depth, target.depth, "layers"),
    ]
    if config.kind != "dflash":  # Its tables have a row for each of the target's tokens.
        sizes.append(("vocab_size", config.vocab_size, target.vocab_size, "tokens"))
    for key, wanted, actual, unit in sizes:
        if wanted != actual:
            raise WrongTargetError(
                f"The draft head in {where} has {key} {wanted}, and the target has {actual} {unit}. {OTHER_MODEL}"
            )
    if config.mask_token_id >= target.vocab_size:
        raise WrongTargetError(
            f"The draft head in {where} has mask_token_id {config.mask_token_id}, and the target has "
            f"{target.vocab_size} tokens. {OTHER_MODEL}"
        )
    if not all(0 <= tap <= target.depth for tap in config.taps):
        raise WrongTargetError(
            f"The draft head in {where} has {config.taps_key} {getattr(config, config.taps_key)}, and the target has "
            f"{target.depth} layers. {OTHER_MODEL}"
        )
