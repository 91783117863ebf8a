"""Checks this machine's back end on tiny random models. Nothing is downloaded."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import mlx.core as mx
import numpy as np

from ... import _backends as backends
from ..._config import LoadConfig
from ..._decode.draft import Budget, Draft, Drafter, DrafterSpec
from ..._decode.sampling import Sampler
from ..._drafters.loading import LocalDrafter
from ..._drafters.mtp import drafter as mtp
from ..._drafters.vocabulary import whole
from ..._engine.conversation import generate, generate_many
from ..._engine.opening import open_core, with_drafter
from ..._errors import brief, silenced
from ..._model.cache import Cache
from ..._resolve.route import resolve
from . import row_costs, target, tiny_models
from .findings import Finding, same_output

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
PROMPT = [3, 14, 15, 92, 65, 35, 89, 79, 3, 14, 15, 92]
REPLY_LENGTH = 18
DEPTH = 4
# The logits may differ from mlx-lm's by this share of their spread.
TOLERANCE = {mx.float32: 0.01, mx.float16: 0.05, mx.bfloat16: 0.25}
CPU_KERNEL_TOLERANCE = 0.25  # Our CPU kernels round activations to 8 bits.
# Blocks of these many rows reach each of Metal's attention kernels, and are padded or cut, in a context this long.
ATTENTION_ROWS = (1, 3, 4, 8, 9, 16)
ATTENTION_KEYS = 1100
ATTENTION_TOLERANCE = 0.02


class _Rigged(Drafter):
    """Drafts the plain reply, going wrong at a different place each round, so that every rollback happens."""

    def __init__(self, truth: list[int], tokens: list[int], cache: Cache) -> None:
        super().__init__(tokens, cache)
        self.truth = truth
        self.rounds = 0

    def propose(self, budget: Budget, sampler: Sampler) -> Draft:
        self.rounds += 1
        draft_tokens = self.truth[len(self.tokens) :][: budget.depth]
        wrong = self.rounds % (DEPTH + 1)
        if wrong < len(draft_tokens):
            draft_tokens[wrong] ^= 1
        return Draft.after(self.tokens, draft_tokens)


class _Trials:
    """The checks of one kind of model in one float type."""

    def __init__(self, kind: str, dtype: mx.Dtype, backend: str) -> None:
        self.kind = kind
        self.dtype = dtype
        self.network = tiny_models.network(kind, dtype)
        self.pair = (self.network, tiny_models.tokenizer())
        config = LoadConfig(self.pair, backend=backend)
        config = config.updated(method="ngram", max_tokens=REPLY_LENGTH, ignore_chat_template=True)
        self.core = open_core(resolve(config))

    def all(self) -> dict[str, Callable[[], Finding]]:
        trials: dict[str, Callable[[], Finding]] = {
            "logits": self._logits,
            "probe": self._probe,
            "rollback": self._rigged,
            "quantized cache": partial(self._rigged, kv_bits=8, quantized_kv_start=0),
            "shared passes": self._shared,
        }
        if self.dtype == mx.float32:
            trials["seeded sampling"] = partial(self._rigged, temp=0.8, seed=1, top_k=20, top_p=0.9)
        if self.kind == "hybrid":
            trials["MTP head"] = partial(self._with_weights, num_draft_tokens=DEPTH)
        trials["trees"] = partial(self._with_weights, num_draft_tokens=DEPTH, tree_nodes=6)
        trials["controller"] = self._with_weights
        return trials

    @cached_property
    def _plain(self) -> list[int]:
        return generate(self.core, PROMPT, method="none").tokens

    @cached_property
    def _methods_with_weights(self) -> list[DrafterSpec]:
        """The hybrid gets a random MTP head, and the others draft for themselves."""
        if self.kind != "hybrid":
            return with_drafter(self.core, LocalDrafter("itself", self.pair), LoadConfig()).methods
        head = tiny_models.mtp_head(self.dtype)
        model = self.core.target
        model.adopt(head)
        return [mtp.method(head, model, whole(model.output_matrix))]

    def _logits(self) -> Finding:
        model = self.core.target
        ours = np.array(model.forward(mx.array(PROMPT), model.make_cache()).logits.astype(mx.float32))
        theirs = np.array(self.network(mx.array([PROMPT]))[0].astype(mx.float32))
        error = float(np.abs(ours - theirs).mean() / theirs.std())
        tolerance = CPU_KERNEL_TOLERANCE if model.backend.computes_in_float32 else TOLERANCE[self.dtype]
        detail = f"They differ from mlx-lm's by {error:.1%} of their spread."
        return Finding("", "ok" if error <= tolerance else "FAILED", detail)

    def _probe(self) -> Finding:
        """These families can do everything, so whatever the probe took away is a fault of this back end."""
        problems = target.limits(self.core.target)
        return Finding("", "FAILED" if problems else "ok", " ".join(problems))

    def _rigged(self, **options: Any) -> Finding:
        plain = generate(self.core, PROMPT, method="none", **options).tokens if options else self._plain
        rigged = DrafterSpec("rigged", DEPTH, partial(_Rigged, PROMPT + plain))
        variant = self.core.variant([rigged], method="auto", num_draft_tokens=DEPTH, **options)
        result = generate(variant, PROMPT)
        if not result.accepted:
            return Finding("", "FAILED", "No draft token was accepted.")
        # Margins tell nothing about a sampled reply, and float32 has hardly any ties.
        if "seed" in options and result.tokens != plain:
            return Finding("", "FAILED", "One seed gave two texts.")
        return same_output("", variant, [(PROMPT, plain, result.tokens)])

    def _shared(self) -> Finding:
        """The second prompt is the first with the start of its reply, so both replies are known."""
        rigged = DrafterSpec("rigged", DEPTH, partial(_Rigged, PROMPT + self._plain))
        length = REPLY_LENGTH // 2
        variant = self.core.variant([rigged], method="auto", num_draft_tokens=DEPTH, max_tokens=length)
        skips = (0, 3)
        prompts = [PROMPT + self._plain[:skip] for skip in skips]
        runs = [
            (prompt, self._plain[skip : skip + length], result.tokens)
            for prompt, skip, result in zip(prompts, skips, generate_many(variant, prompts), strict=True)
        ]
        return same_output("", variant, runs)

    def _with_weights(self, **options: Any) -> Finding:
        variant = self.core.variant(self._methods_with_weights, method="auto", **options)
        result = generate(variant, PROMPT)
        if options and not result.drafted:  # The controller is free to draft nothing.
            return Finding("", "FAILED", "Nothing was drafted.")
        return same_output("", variant, [(PROMPT, self._plain, result.tokens)])


def _failure(error: Exception) -> str:
    return f"{type(error).__name__}: {brief(error)}."


def _check_model(kind: str, dtype_name: str, backend: str) -> Finding:
    """On a back end that has never run this, anything may fail. One failure does not hide the other results."""
    name = f"{kind}, {dtype_name}"
    try:
        trials = _Trials(kind, DTYPES[dtype_name], backend).all()
    except Exception as error:
        return Finding(name, "FAILED", f"loading: {_failure(error)}")
    passed = []
    failed = []
    for part, trial in trials.items():
        try:
            finding = trial()
        except Exception as error:
            finding = Finding(part, "FAILED", _failure(error))
        if finding.status == "ok":
            passed.append(f"{part} (a rounding tie)" if finding.rounding_tie else part)
        else:
            failed.append(f"{part}: {finding.detail}")
    return Finding(name, "FAILED", " ".join(failed)) if failed else Finding(name, "ok", ", ".join(passed))


def _check_attention(backend: backends.Backend) -> Finding:
    """Compares one KV head of a 27B's attention with NumPy's, since the tiny models' contexts are short."""
    random = np.random.default_rng(0)
    keys, values = random.normal(size=(2, 1, 1, ATTENTION_KEYS, 256)).astype(np.float16)
    wrong = []
    for rows in ATTENTION_ROWS:
        # Each query is close to its own key and to the next, so a mask that is off by one changes much.
        own = keys[:, :, -rows:]
        queries = (0.4 * (own + np.roll(own, -1, axis=2)) + 0.1 * random.normal(size=(1, 6, rows, 256))).astype("f2")
        scores = queries.astype(np.float32) @ keys.astype(np.float32).swapaxes(2, 3) / 16
        weights = np.exp(scores) * np.tri(rows, ATTENTION_KEYS, ATTENTION_KEYS - rows)
        expected = weights @ values / weights.sum(axis=-1, keepdims=True)
        inputs = [mx.array(part) for part in (queries, keys, values)]
        found = backend.attend(inputs[0], inputs[1], inputs[2], None, 1 / 16, "causal" if rows > 1 else None)
        if not np.abs(np.array(found) - expected).max() <= ATTENTION_TOLERANCE:
            wrong.append(rows)
    if wrong:
        return Finding("attention", "FAILED", f"It is wrong for blocks of {', '.join(map(str, wrong))} rows.")
    return Finding("attention", "ok", f"It is right for blocks of 1 to 16 rows after {ATTENTION_KEYS:,} tokens.")


def check(backend: str) -> Iterator[Finding]:
    backends.require_known(backend)
    # An M5 would multiply float32 matrices in TF32, which is too coarse for the float32 checks.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    chosen = backends.choose(backend)
    yield Finding("back end", "ok", chosen.name)
    for kind in tiny_models.CONFIGS:
        for dtype_name in DTYPES:
            with silenced():
                finding = _check_model(kind, dtype_name, backend)
            yield finding
    if mx.default_device() == mx.gpu:
        try:
            yield _check_attention(chosen)
            yield from row_costs.of_matmuls()
        except (RuntimeError, MemoryError) as error:
            yield Finding("Metal", "FAILED", _failure(error))
