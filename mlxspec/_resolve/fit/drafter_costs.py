"""What a drafter holds in memory, what it reads to draft, and how often its drafts are expected to be accepted."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..._drafters import vocabulary
from ..._drafters.heads import quantize
from ..._drafters.heads.window import DSPARK_WINDOW
from ..._quantization import UNQUANTIZED, Quantization
from ..drafters import KnownDrafter
from .dispatch import FOUR_BIT_BYTES, Matrix
from .footprint import DrafterMemory, Footprint, Weights

HEAD_QUANTIZATION = Quantization(quantize.GROUP_SIZE, quantize.DEFAULT_BITS)
# A drafter whose size is not known is taken to have this share of the target's weights.
HEAD_SHARE = 0.05
MODEL_SHARE = 0.1
# Published block heads have five layers of the target's width, whose KV caches hold this many numbers a token.
BLOCK_LAYERS = 5
BLOCK_KV_NUMBERS = 2 * 8 * 128
TABLE_RANK = 256  # The width of DFlash 2's codebooks and of DSpark's Markov head.


@dataclass(frozen=True)
class Acceptance:
    """The chance that the first draft token is accepted. Each later one, if reached, has `decay` times the last's."""

    prose: float
    code: float
    decay: float = 1.0


# These give the tokens a round that others report. An MTP head yields 2.3 to 3.4, and DFlash 2 from 3 to 5.
ACCEPTANCE = {
    "mtp": Acceptance(0.68, 0.86, decay=0.94),
    "dflash2": Acceptance(0.70, 0.86),
    "dspark": Acceptance(0.68, 0.845),
    "dflash": Acceptance(0.58, 0.77),
    "draft-model": Acceptance(0.5, 0.85),
    "medusa": Acceptance(0.45, 0.65, decay=0.7),
}
OTHER_HEADS = Acceptance(0.55, 0.8, decay=0.94)


@dataclass(frozen=True)
class BlockKind:
    rows: int
    tables: int  # It has this many tables with a row for each token, which stay in 16 bits and are not read whole.
    window: int | None


BLOCK_KINDS = {
    "dflash": BlockKind(rows=16, tables=0, window=None),
    "dflash2": BlockKind(rows=8, tables=2, window=2048),
    "dspark": BlockKind(rows=8, tables=1, window=DSPARK_WINDOW),
}
OWN_OUTPUT = ("assistant", "eagle3", "peagle", "medusa")  # These do not read the target's output matrix.


@dataclass(frozen=True)
class DrafterCost:
    memory: DrafterMemory = field(default_factory=DrafterMemory)
    matrices: Counter[Matrix] = field(default_factory=Counter)  # One of its passes reads these.
    layers: int = 0
    acceptance: Acceptance = OTHER_HEADS
    block_rows: int | None = None  # It drafts in one pass of this many rows, and not in a pass for each token.


def _as_matrix(width: int, nbytes: float, bits: int) -> Matrix:
    """All of a drafter's layers as one matrix, where only their size is known."""
    weight_bytes = 2 if bits == UNQUANTIZED else (bits + 0.5) / 8
    return Matrix(width, int(nbytes / weight_bytes / width), bits, nbytes)


def _stored_bits(drafter: KnownDrafter) -> int:
    stored = (drafter.config or {}).get("quantization")
    bits = stored.get("bits") if isinstance(stored, dict) else None
    return bits if isinstance(bits, int) and bits > 0 else UNQUANTIZED


def _setting(drafter: KnownDrafter, key: str, default: int) -> int:
    value = (drafter.config or {}).get(key)
    return value if isinstance(value, int) and value > 0 else default


def _kv_numbers(drafter: KnownDrafter, default: int) -> int:
    """The numbers that one of the drafter's layers keeps for a token."""
    heads = _setting(drafter, "num_attention_heads", 0)
    if not heads:
        return default
    head_size = _setting(drafter, "head_dim", _setting(drafter, "hidden_size", 0) // heads)
    return 2 * _setting(drafter, "num_key_value_heads", heads) * head_size


def _loaded_head(model: Footprint, drafter: KnownDrafter, stored_bytes: float) -> Matrix:
    """A head that is stored in 16 bits is quantized as it loads."""
    bits = _stored_bits(drafter)
    if bits == UNQUANTIZED:
        return _as_matrix(model.width, stored_bytes / 2 * FOUR_BIT_BYTES, HEAD_QUANTIZATION.bits)
    return _as_matrix(model.width, stored_bytes, bits)


def _trimmed(output: Matrix, target: Weights) -> Matrix:
    """A head scores only the frequent tokens, where that pays."""
    rule = vocabulary.default_rule(output.outputs, output.inputs, output.nbytes, target.nbytes)
    if rule is None:
        return output
    nbytes = rule.trimmed_bytes(output.outputs, output.inputs, output.nbytes)
    return Matrix(output.inputs, rule.size, vocabulary.BITS, nbytes)


def _block_head(model: Footprint, drafter: KnownDrafter, target: Weights, output: Matrix) -> DrafterCost:
    kind = BLOCK_KINDS[drafter.method]
    layers = _setting(drafter, "num_hidden_layers", BLOCK_LAYERS)
    tables = 2 * kind.tables * output.outputs * _setting(drafter, "selector_rank", TABLE_RANK)
    if drafter.size:
        tables = min(tables, drafter.size // 2)
        head = _loaded_head(model, drafter, drafter.size - tables)
    else:
        # A layer has an MLP that is about 3.4 times as wide, its attention, and a share of the input projection.
        head = _loaded_head(model, drafter, 2 * layers * 13.5 * model.width**2)
    token_bytes = layers * _kv_numbers(drafter, BLOCK_KV_NUMBERS) * model.activation_bytes
    # On a dense target a block head is outranked only if it is reported at about 3 tokens a round.
    is_weak = drafter.outranked and not model.active_experts
    return DrafterCost(
        memory=DrafterMemory(int(head.nbytes) + tables, token_bytes, kind.window),
        matrices=Counter([head, _trimmed(output, target)]),
        layers=layers,
        acceptance=ACCEPTANCE["dflash" if is_weak else drafter.method],
        block_rows=min(_setting(drafter, "block_size", kind.rows), 16),
    )


def _draft_model(model: Footprint, drafter: KnownDrafter, target: Weights) -> DrafterCost:
    nbytes = drafter.size or int(MODEL_SHARE * target.nbytes)
    layers = _setting(drafter, "num_hidden_layers", model.layers // 2)
    numbers = _kv_numbers(drafter, model.layer_token_bytes // model.activation_bytes // 2)
    width = _setting(drafter, "hidden_size", model.width)
    memory = DrafterMemory(nbytes, layers * numbers * model.dtype.size)
    matrices = Counter([_as_matrix(width, nbytes, _stored_bits(drafter))])
    return DrafterCost(memory, matrices, layers, ACCEPTANCE["draft-model"])


def _other_head(model: Footprint, drafter: KnownDrafter, target: Weights, output: Matrix) -> DrafterCost:
    parameters = sum(matrix.size for matrix in target.matrices.elements())
    head = _loaded_head(model, drafter, drafter.size or 2 * HEAD_SHARE * parameters)
    cost = _autoregressive(model, drafter, Weights(int(head.nbytes), Counter([head])), output)
    if drafter.method in ("assistant", "medusa"):  # These keep no KV cache of their own.
        cost = replace(cost, memory=DrafterMemory(cost.memory.weights))
    if drafter.method in ("peagle", "medusa"):
        cost = replace(cost, block_rows=8 if drafter.method == "peagle" else 1)
    return cost


def _autoregressive(model: Footprint, drafter: KnownDrafter, head: Weights, output: Matrix) -> DrafterCost:
    matrices = head.matrices if drafter.method in OWN_OUTPUT else head.matrices + Counter([output])
    memory = DrafterMemory(head.nbytes, model.layer_token_bytes, has_lanes=True)
    layers = _setting(drafter, "num_hidden_layers", 1) if drafter.method == "assistant" else 1
    return DrafterCost(memory, matrices, layers, ACCEPTANCE.get(drafter.method, OTHER_HEADS))


def cost(model: Footprint, drafter: KnownDrafter, target: Weights, quantization: Quantization | None) -> DrafterCost:
    """Text lookup costs nothing, and no gain is projected for it: that depends wholly on the prompt."""
    if drafter.method == "ngram":
        return DrafterCost()
    if drafter.method == "draft-model":
        return _draft_model(model, drafter, target)
    if model.output is None:  # No head can draft for a model whose embedding cannot be found.
        return DrafterCost()
    output = model.matrix(model.output, quantization)
    if drafter.method in BLOCK_KINDS:
        return _block_head(model, drafter, target, output)
    output = _trimmed(output, target)
    if drafter.id is None and model.head is not None:
        # A conversion quantizes the head like its target.
        return _autoregressive(model, drafter, model.weights(model.head, quantization or HEAD_QUANTIZATION), output)
    return _other_head(model, drafter, target, output)
