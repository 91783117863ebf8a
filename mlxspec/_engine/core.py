"""A loaded target and its drafters, as the other packages see them. It turns options into the parts of a request."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from .._backends import tiles
from .._chat.prompt import SLICE, EncodedPrompt, PromptEncoder, PromptInput
from .._chat.rules import ReplyRules
from .._chat.tools import NO_TOOLS, Toolset
from .._chat.transcript import Transcript
from .._checkpoint import generation_config
from .._checkpoint.language_model import LanguageModel
from .._control.calibration import Calibration
from .._control.controller import Controller
from .._control.costs import Setup
from .._decode import vocabulary
from .._decode.detokenizer import Detokenizer
from .._decode.draft import Budget, DrafterSpec
from .._decode.loop import Decoder
from .._decode.policy import Policy
from .._decode.reply import Reply
from .._decode.request import Request
from .._decode.sequence import Sequence
from .._decode.sharded import ShardedDecoder
from .._drafters import lookup
from .._drafters.registry import LOOKUPS
from .._errors import OptionError, log
from .._model import fingerprint
from .._model.cache import KVQuantization
from .._model.model import Model
from .._model.parts import recast
from .._options import Options
from .._vision.sight import Sight
from . import overflow
from .learning import IdleLearner
from .resolved import Resolved
from .stream import ReplyStream

FORBIDDING = -1e4  # This bias keeps a token from being sampled, and fits in 16 bits.


@dataclass(eq=False)
class EngineCore:
    resolved: Resolved
    target: Model
    source: LanguageModel
    methods: list[DrafterSpec]  # The best comes first.
    defaults: Options
    context_length: int
    known_ids: int  # One more than the greatest token id that has text.
    context_note: str = ""  # Why the context is shorter than the model's own, if the user did not ask for that.
    keeps_calibration: bool = True  # Whether what the controller learns is read from the disk and written there.
    chat_template: str | None = None  # This is the source of a template to use in place of the model's.
    learner: IdleLearner | None = None
    _learner_bytes: int = 0
    _key_before_swaps: tuple[str, str, str] | None = None
    _warned_of_prediction: bool = False

    @property
    def tokenizer(self) -> Any:
        return self.source.tokenizer

    @property
    def weight_bytes(self) -> int:
        """The weights of the target and of its drafters."""
        return self.target.weight_bytes + sum(method.size for method in self.methods) + self._learner_bytes

    def add_weight_bytes(self, nbytes: int) -> None:
        """Count weights that the learner keeps for as long as the core lives. This comes before any scheduler."""
        self._learner_bytes += nbytes
        if needs := self.resolved.memory:
            self.resolved = replace(self.resolved, memory=replace(needs, weight_bytes=needs.weight_bytes + nbytes))

    def swap_drafter(self, tuned: DrafterSpec) -> None:
        """Have new sequences draft with a tuned version of the drafter. No request may be running.

        It takes over the calibration and the cached rows. Rows that its forerunner made can only cost draft tokens.
        """
        self._key_before_swaps = self.drafter_key(self.methods[0])
        self.methods = [replace(tuned, identity=self.methods[0].identity), *self.methods[1:]]

    def drafter_key(self, method: DrafterSpec) -> tuple[str, str, str]:
        """Names the weights of the method that has them, as they were loaded, for the prompt cache on disk."""
        network = method.network
        return self._key_before_swaps or (method.name, fingerprint.structure(network), fingerprint.all_weights(network))

    def take_back_cast(self) -> None:
        """Give the target its published float type again, if float16 was our choice. Its heads follow it."""
        if self.resolved.is_cast_by_us and self.target.dtype == mx.float16:
            overflow.take_back_cast(self.source.network, self.resolved)
            self.target.follow_weights(self.source.network)
            for method in self.methods:
                if method.network is not None and method.name != "draft-model":
                    recast(method.network, self.target.dtype)
                    mx.eval(method.network)

    def variant(self, methods: list[DrafterSpec], **changes: Any) -> "EngineCore":
        """Return a core for trials on the same target. It starts with nothing learned, and stores nothing."""
        return replace(self, methods=methods, defaults=self.defaults.updated(changes), keeps_calibration=False)

    @cached_property
    def _auto_lookup(self) -> DrafterSpec:
        """The lookup of `auto` is `ngram`, with a memory of earlier replies."""
        return lookup.ngram(lookup.Replies())

    def forget_replies(self) -> None:
        """Start the lookups afresh, so that a repeated prompt does not find its own answer in them."""
        self.methods = [LOOKUPS[method.name]() if method.name in LOOKUPS else method for method in self.methods]
        self._auto_lookup = lookup.ngram(lookup.Replies())

    @cached_property
    def sight(self) -> Sight:
        return Sight(self.source, self.target.backend, self.resolved.fetch_tower)

    @cached_property
    def prompts(self) -> PromptEncoder:
        return PromptEncoder(self.tokenizer, self.target.vocab_size, self.chat_template, self.sight)

    @cached_property
    def rules(self) -> ReplyRules:
        size = self.target.vocab_size
        end_tokens = vocabulary.end_tokens(self.tokenizer, self.defaults.extra_eos_token, size)
        return ReplyRules(self.prompts, size, self.known_ids, end_tokens)

    @cached_property
    def recommended_sampling(self) -> dict[str, Any]:
        return generation_config.recommended_sampling(self.source.folder)

    @cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        if not self.recommended_sampling:
            log.warning(f"{self.source.name} has no generation_config.json that recommends sampling, so it is greedy.")
        return self.recommended_sampling

    def settle_sampling(self) -> None:
        """For commands that follow the model unasked. If it recommends nothing, greedy decoding needs no warning."""
        if self.defaults.sampling == "model" and not self.recommended_sampling:
            self.defaults = self.defaults.updated({"sampling": "greedy"})

    def open(self, prompt: PromptInput, options: Options, toolset: Toolset = NO_TOOLS) -> ReplyStream:
        """Make a reply ready for a scheduler that keeps prompts. This and its two steps do no MLX work."""
        return self.start(self.with_checkpoints(self.encode(prompt, options, toolset)), options, toolset)

    def encode(self, prompt: PromptInput, options: Options, toolset: Toolset = NO_TOOLS) -> EncodedPrompt:
        return self.prompts.encode(prompt, options, self.context_length, self.rules.described(toolset))

    def with_checkpoints(self, prompt: EncodedPrompt) -> EncodedPrompt:
        return replace(prompt, checkpoints=self.prompts.boundaries(prompt))

    def request(self, prompt: EncodedPrompt, options: Options) -> Request:
        """Make a request whose text nobody will read."""
        return self.start(prompt, options).request

    def start(self, prompt: EncodedPrompt, options: Options, toolset: Toolset = NO_TOOLS) -> ReplyStream:
        """Make a request from what `encode` gave, with the stream from which its reply is read."""
        vocab_size = self.target.vocab_size
        for token in options.logit_bias or {}:
            if token >= vocab_size:
                raise OptionError("logit_bias", f"has token {token}. This model's ids run from 0 to {vocab_size - 1}.")
        if options.sampling == "model":
            options = options.with_recommended(self._sampling_defaults)
        demands = self.rules.demands(toolset, options)
        if forbidden := self.rules.forbidden_tokens(prompt, options, demands):
            options = options.updated({"logit_bias": (options.logit_bias or {}) | dict.fromkeys(forbidden, FORBIDDING)})
        room = self.context_length - len(prompt.tokens)
        end_tokens = vocabulary.end_tokens(self.tokenizer, options.extra_eos_token, vocab_size) | prompt.end_tokens
        transcript = Transcript(self.rules.parser(prompt, options, demands), demands)
        reply = Reply(
            Detokenizer(self.prompts.spelling, self.known_ids, prompt.is_continued),
            transcript,
            end_tokens,
            min(room, options.max_tokens or room),
        )
        request = Request(
            prompt,
            options,
            reply,
            constraint=self.rules.constraint(prompt, options, demands),
            xtc_spared=[*self.tokenizer.encode("\n"), *end_tokens] if options.xtc_probability else (),
            prediction=self._prediction(options),
        )
        return ReplyStream(request, transcript, self.target.backend.name, self.context_length)

    def _prediction(self, options: Options) -> list[int]:
        if not options.prediction:
            return []
        if not self._warned_of_prediction and not any(method.is_lookup for method in self.active_methods(options)):
            self._warned_of_prediction = True
            log.warning(
                "A prediction adds no speed here, since only lookup reads it. "
                "Use --method auto without a fixed depth, or --method ngram."
            )
        tokens: list[int] = []
        for start in range(0, len(options.prediction), SLICE):  # A tokenizer takes some 200 bytes for each character.
            if len(tokens) < self.context_length:  # No reply could reach the rest.
                tokens += self.prompts.spelling.encode(options.prediction[start : start + SLICE])
        return [token for token in tokens if token < self.target.vocab_size]

    def active_methods(self, options: Options) -> list[DrafterSpec]:
        """Return the methods that may draft. Unless the size is fixed, `auto` adds lookup to a drafter with weights."""
        if options.method == "none" or 0 in (options.num_draft_tokens, options.max_draft_tokens):
            return []
        if options.method == "auto":
            methods = self.methods[:1]
            if not options.num_draft_tokens and not options.tree_nodes:
                methods += [method for method in self.methods[1:] if method.name == "ngram"]
            return [self._auto_lookup if method.name == "ngram" else method for method in methods]
        if chosen := [method for method in self.methods if method.name == options.method]:
            return chosen
        loaded = ", ".join(["none", *(method.name for method in self.methods)])
        raise OptionError("method", f"is {options.method!r}, and this engine was not loaded for it. It has: {loaded}.")

    def require_possible(self, options: Options) -> None:
        """Refuse settings that this target or its drafter cannot run."""
        methods = self.active_methods(options)
        trees = self.target.capabilities.trees
        if options.tree_nodes and methods and not trees:
            raise OptionError("tree_nodes", f"cannot be used with this model: {trees.reason}. Leave it out.")
        if options.tree_nodes and methods and not methods[0].supports_trees:
            raise OptionError(
                "tree_nodes",
                f"needs a drafter that ranks alternatives, and this {methods[0].name} drafter cannot. "
                "Leave it out, or use a head or {} suffix.",
                "method",
            )
        if quantization := kv_quantization(options):
            self.target.make_cache(quantization)

    def decoder(self, options: Options) -> Decoder:
        policy = self._policy(options)
        return ShardedDecoder(policy, self.source.ranks) if self.source.ranks else Decoder(policy)

    def _policy(self, options: Options) -> Policy:
        methods = self.active_methods(options)
        if not methods:
            return Policy(None, Budget(0))
        method = methods[0]
        if options.num_draft_tokens or options.tree_nodes:
            return Policy(method, Budget(options.num_draft_tokens or method.depth, options.tree_nodes))
        return Controller(self.calibration, options.max_draft_tokens)

    @cached_property
    def calibration(self) -> Calibration:
        best = self.methods[0]
        subject = [self.target.backend.name, self.target.signature, best.name, best.identity]
        setup = Setup(best.relative_cost, best.one_pass, tiles.rows_here())
        return Calibration(setup, subject if self.keeps_calibration else None)

    def sequences(self, options: Options) -> Callable[[], Sequence]:
        """Return a function that makes empty sequences, with the drafters that the core has at that time."""
        self.require_possible(options)
        return lambda: Sequence(self.target, self.active_methods(options), kv_quantization(options))


def kv_quantization(options: Options) -> KVQuantization | None:
    if options.kv_bits is None:
        return None
    return KVQuantization(options.kv_bits, options.kv_group_size, options.quantized_kv_start)
