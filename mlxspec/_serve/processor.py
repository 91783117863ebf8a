"""A request made ready for the scheduler, and its reply on the way back."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from .._chat.events import ReplyEvent, Text
from .._chat.grammar.demands import Demands
from .._chat.parser import OutputParser
from .._chat.prompt import EncodedPrompt
from .._decode.reply import Chunk, Logprobs
from .._decode.request import Request
from .._decode.vocabulary import common_subsequence_length
from .._engine.core import EngineCore
from .._errors import ContextLengthError, MlxspecError
from .._options import Options
from .chat_request import ChatRequest, End, Event, Json, Refusal

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_TOOLS = 512
CHARACTERS_A_TOKEN = 64  # A prompt with more than this for each token of the context is refused unread.
# A request may set a template's variables, but not the template, nor anything else that renders it.
RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}


class ReplyStream:
    """The worker's thread calls `add` and `end`. Any thread may set `cancelled`."""

    def __init__(self, request: Request, parser: OutputParser, context_length: int) -> None:
        self.request = request
        self.deliver: Callable[[Event | MlxspecError], object] = lambda event: None
        self.cancelled = False
        self._parser = parser
        self._context_length = context_length
        self._tokens = 0
        self._reasoning_tokens = 0
        self._logprobs: list[Logprobs] = []  # These belong to text that the parser is holding back.

    @property
    def satisfied(self) -> bool:
        """Whether the client has all that it asked for, so that the reply can end early."""
        return self._parser.finished

    def add(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if self.satisfied:
                break
            self._tokens += 1
            was_reasoning = self._parser.in_reasoning
            events = self._parser.add(chunk.text)
            if was_reasoning or self._parser.in_reasoning:
                self._reasoning_tokens += 1
                self._logprobs = []
            elif chunk.logprobs:
                self._logprobs.append(chunk.logprobs)
            self._deliver(events)

    def end(self) -> None:
        request = self.request
        if not self.satisfied:
            self._deliver(self._parser.end(request.reply.pieces[-1], cut_off=request.finish_reason == "length"))
        if self._logprobs:
            self.deliver(Text("", self._logprobs))
        reason = "stop" if self.satisfied else str(request.finish_reason)
        drafted = request.stats.drafted
        accepted = request.stats.accepted
        if request.prediction:
            drafted = len(request.prediction)
            accepted = common_subsequence_length(request.reply.tokens[: self._tokens], request.prediction)
        self.deliver(
            End(
                reason="tool_calls" if self._parser.calls and reason == "stop" else reason,
                stop=self._parser.stop_string,
                prompt=len(request.prompt),
                cached=request.cached_tokens,
                written=self._tokens,
                thought=self._reasoning_tokens,
                drafted=drafted,
                accepted=accepted,
                context_full=reason == "length" and len(request.prompt) + self._tokens >= self._context_length,
            )
        )

    def _deliver(self, events: list[ReplyEvent]) -> None:
        for event in events:
            self.deliver(replace(event, logprobs=self._logprobs) if isinstance(event, Text) else event)
            self._logprobs = []


class RequestProcessor:
    """Checks requests and turns them into reply streams. It does no MLX work."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core

    def count(self, ask: ChatRequest, size: int) -> int:
        """Counts even a prompt that does not fit, since that is how a client finds out."""
        options = self._options(ask, size)
        try:
            return len(self._encode(ask, options).tokens)
        except ContextLengthError as error:
            assert error.tokens is not None
            return error.tokens

    def open(self, ask: ChatRequest, size: int) -> ReplyStream:
        core = self.core
        options = self._options(ask, size)
        prompt = self._encode(ask, options)
        demands = _demands(ask, options)
        request = core.request(
            prompt,
            options.updated({"stop": ()}),  # The parser applies these, because it knows what is the answer.
            demands=demands,
            checkpoints=core.prompts.boundaries(prompt),
            whole_reply_penalties=True,
        )
        if not prompt.is_chat:
            return ReplyStream(request, OutputParser(None, stop=options.stop), core.context_length)
        template = core.prompts.template
        parser = OutputParser(
            template.family,
            demands.tools,
            in_reasoning=prompt.in_reasoning,
            stop=options.stop,
            one_call=ask.one_call,
            json_answer=demands.schema is not None,
            marker_tokens=template.marker_tokens,
        )
        return ReplyStream(request, parser, core.context_length)

    def spelling(self, token: int) -> dict[str, Any]:
        data = self.core.prompts.spelling.token_bytes(token) if token < self.core.known_ids else b""
        return {"token": data.decode(errors="replace"), "bytes": list(data)}

    def _encode(self, ask: ChatRequest, options: Options) -> EncodedPrompt:
        """With `tool_choice: none` the tools stay in the prompt, and so in the cache, if calls can be forbidden."""
        is_hidden = ask.tool_choice == "none" and self.core.rules.call_token is None
        return self.core.encode(ask.prompt, options, () if is_hidden else ask.tools)

    def _options(self, ask: ChatRequest, size: int) -> Options:
        """`size` is the prompt's, in characters."""
        limit = self.core.context_length
        if size > CHARACTERS_A_TOKEN * limit:
            raise ContextLengthError(
                f"The prompt is too long: this model's context holds {limit} tokens. Shorten it.", limit
            )
        if reserved := ask.template.keys() & RESERVED:
            message = f"chat_template_kwargs cannot set {min(reserved)!r}. Leave it out."
            raise Refusal(400, message, "chat_template_kwargs")
        if len(ask.tools) > MAX_TOOLS:
            raise Refusal(400, f"A request may have {MAX_TOOLS} tools. Send fewer.", "tools")
        is_chat = bool(ask.prompt) and isinstance(ask.prompt[0], dict)
        changes = {key: value for key, value in ask.options.items() if value is not None}
        changes |= {"chat_template_config": self._template_settings(ask), "ignore_chat_template": not is_chat}
        options = self.core.defaults.updated(changes)
        if len(options.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in options.stop):
            message = f"A request may have {MAX_STOPS} stop strings of {MAX_STOP_LENGTH} characters. Use less."
            raise Refusal(400, message, ask.option_fields.get("stop", "stop"))
        return options

    def _template_settings(self, ask: ChatRequest) -> Json:
        """The request's fields win over the server's settings, and its `chat_template_kwargs` over both."""
        settings = dict(self.core.defaults.chat_template_config or {})
        thinking = ask.options.get("thinking")
        if thinking is None:
            thinking = self.core.defaults.thinking
        else:
            settings.pop("enable_thinking", None)
        if ask.reasoning_effort and thinking is not False:
            settings |= self.core.prompts.template.effort_settings(ask.reasoning_effort)
        if ask.continues:
            settings |= {"add_generation_prompt": False, "continue_final_message": True}
        return settings | ask.template


def _demands(ask: ChatRequest, options: Options) -> Demands:
    allowed = [tool for tool in ask.tools if not ask.allowed_tools or tool.name in ask.allowed_tools]
    if ask.tool_choice == "none":
        return Demands(options.json_schema)
    required = ask.tool_choice == "required"
    return Demands(
        schema=None if required else options.json_schema,
        tools=allowed,
        required=required,
        restricted=len(allowed) < len(ask.tools),
        one_call=ask.one_call,
    )
