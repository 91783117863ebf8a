"""Which kind of block head a checkpoint holds, and the kinds and settings that mlxspec refuses."""

from collections.abc import Collection

from ..._errors import MlxspecError, log
from ..._model.config import Config, flat_config

# Block heads that do not run here, each with a part of a tensor's name that gives it away.
UNSUPPORTED = {
    "DSpine": "selected_prefix_bridge.",
    "XPress": "refiner_head.",
    "Domino": "prefix_gru.",
    "DFly": "hidden_correction.",
}
# A key with one of these prefixes is about the head's own arithmetic, wherever it stands.
OWN_PREFIXES = ("conv_", "selector_", "markov_", "dflash_", "dspark_")
# Keys that change nothing at inference: bookkeeping, training settings, and other engines' tuning.
IGNORED = frozenset(
    """
    _name_or_path architectures attention_dropout auto_map bos_token_id chunk_size_feed_forward dtype eos_token_id
    id2label initializer_range is_encoder_decoder label2id max_window_layers output_attentions output_hidden_states
    pad_token_id pretraining_tp problem_type return_dict tie_word_embeddings torch_dtype transformers_version use_cache
    use_sliding_window quantization quantization_config training

    dflash_config transformer_layer_config speculators_config speculators_model_type speculators_version
    target_hidden_size projector_type has_lm_head use_confidence_head use_aux_hidden_state hidden_activation

    attn_output_gate partial_rotary_factor confidence_head_alpha confidence_temperatures loss_decay_gamma max_anchors
    num_anchors min_log_snr max_log_snr selector_loss_alpha block_size_policy dflash_initial_block_size
    """.split()  # noqa: SIM905
)


def _keys(config: Config) -> Config:
    """The config with its nested keys. It may be any model's, and has not been checked."""
    nested = config.get("dflash_config")
    return config | nested if isinstance(nested, dict) else config


def _labels(config: Config) -> str:
    """All that a config says about its own kind."""
    keys = _keys(config)
    stated = [keys.get(key) for key in ("architectures", "speculators_model_type", "projector_type", "model_arch")]
    if "selected_prefix_code_bridge" in keys:  # DSpine heads often call themselves DFlash.
        stated.append("dspine")
    if keys.get("selector_rank"):
        stated.append("dflash2")
    if "markov_rank" in keys:
        stated.append("dspark")
    return str(stated).lower()


def kind_of(config: Config, names: Collection[str]) -> str | None:
    """The kind of a block head, or None for anything else. Tensors outrank the config, whose names are unreliable."""
    # A language model may bundle a head under a prefix of its own, so only names at the top count.
    modules = {name.removeprefix("model.").partition(".")[0] for name in names}
    if "candidate_selector" in modules:
        return "dflash2"
    if modules & {"markov_head", "confidence_head"}:
        return "dspark"
    labels = _labels(config)
    if "eagle" in labels:
        return None
    # A head that has lost its own tensors keeps its kind, so that the error names them.
    if "dflash2" in labels and (not names or _keys(config).get("selector_rank")):
        return "dflash2"
    if "dspark" in labels and (not names or "markov_rank" in _keys(config)):
        return "dspark"
    if {"fc", "hidden_norm"} <= modules:
        return "dflash"
    reads_layers = "target_layer_ids" in config or "aux_hidden_state_layer_ids" in config
    if "dflash" in labels or "dflash_config" in config or (reads_layers and "block_size" in config):
        return "dflash"
    return "dflash" if any(name.lower() in labels for name in ("dspark", *UNSUPPORTED)) else None


def require_supported(config: Config, names: Collection[str], where: str) -> None:
    labels = _labels(config)
    for kind, marker in UNSUPPORTED.items():
        if kind.lower() in labels or any(marker in name for name in names):
            raise MlxspecError(
                f"{where} holds a block head of the {kind} kind, which mlxspec cannot run. "
                "Use a DFlash 2, DSpark or DFlash head: `mlxspec plan` lists those for this model."
            )


def require_known_keys(kind: str, config: Config, target: Config | None, where: str) -> None:
    """Refuse a setting of the head's own that is not understood: ignoring it would silently lower acceptance.

    Any other unknown key only draws a warning, because trainers leave many behind. So do all of a plain DFlash
    head's. Some configs start as a copy of the `target`'s, and the keys that they share with it are passed over.
    """
    from .config import BlockConfig, bad_key  # `mlxspec list` only tells kinds apart, and should not wait for this.

    unknown = flat_config(config).keys() - BlockConfig.model_fields.keys() - IGNORED
    nested = config.get("dflash_config") or {}
    own = sorted(key for key in unknown if key in nested or key.startswith(OWN_PREFIXES))
    if own and kind != "dflash":
        raise bad_key(where, own[0], "is unknown to mlxspec, and may change how the head must be run")
    if target is not None and (others := sorted(unknown - target.keys())):
        log.warning(
            f"The config of the draft head in {where} has keys that mlxspec ignores: {', '.join(others)}. "
            "`mlxspec check` shows whether the head drafts well without them."
        )
