"""The public way to an engine. Each call opens a reply as the server does, and reads it from the engine's thread."""

import asyncio
import gc
import json
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

import mlx.core as mx
from pydantic import BaseModel

from ._chat.images import attached
from ._chat.prompt import PromptInput
from ._chat.result import Chunk, Result
from ._chat.tools import Toolset
from ._config import LoadConfig
from ._engine.core import EngineCore
from ._engine.opening import open_core
from ._engine.runner import CLOSED, Call, Delivery, Runner
from ._engine.stream import ReplyStream
from ._errors import MlxspecError, OptionError, SchemaMismatchError, brief, log
from ._keywords import CallKeywords, ReplyKeywords, listing_keywords
from ._resolve.route import resolve


class Engine:
    """`mlxspec.load` makes it. Any thread or event loop may call it, and calls that overlap share one batch.

    A prompt is text, a list of messages or a list of token ids. What it shares with an earlier one is not read again.
    """

    def __init__(self, core: EngineCore) -> None:
        self._loaded: EngineCore | None = core
        self._runner = Runner(core)
        self._stop_runner = weakref.finalize(self, self._runner.close)

    @property
    def _core(self) -> EngineCore:
        if self._loaded is None:
            raise MlxspecError(CLOSED)
        return self._loaded

    @property
    def tokenizer(self) -> Any:
        """The target's tokenizer, as `mlx_lm.load` gives it."""
        return self._core.tokenizer

    @listing_keywords
    def generate(self, prompt: PromptInput, **options: Unpack[CallKeywords]) -> Result:
        """Return the whole reply."""
        ((_, result),) = self._results([self._open(prompt, options)])
        return result

    @listing_keywords
    def stream(self, prompt: PromptInput, **options: Unpack[CallKeywords]) -> Generator[Chunk, None, None]:
        """Yield the reply as it is written. Bad input raises here, before the first chunk is asked for."""
        return self._chunks(self._open(prompt, options))

    @listing_keywords
    async def agenerate(self, prompt: PromptInput, **options: Unpack[CallKeywords]) -> Result:
        """`generate` for asyncio. Cancelling it ends the reply."""
        (last,) = [chunk async for chunk in self._async_chunks(prompt, options, is_streamed=False)]
        assert last.result is not None
        return last.result

    @listing_keywords
    def astream(self, prompt: PromptInput, **options: Unpack[CallKeywords]) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. Bad input raises when the first chunk is awaited."""
        return self._async_chunks(prompt, options, is_streamed=True)

    @listing_keywords
    def generate_many(
        self,
        prompts: Iterable[PromptInput],
        *,
        per_prompt: Sequence[CallKeywords] | None = None,
        **options: Unpack[CallKeywords],
    ) -> list[Result]:
        """Answer many prompts in one batch, and return their results in order. `per_prompt` has keywords for each."""
        results = dict(self.generate_as_completed(prompts, per_prompt=per_prompt, **options))
        return [results[index] for index in range(len(results))]

    @listing_keywords
    def generate_as_completed(
        self,
        prompts: Iterable[PromptInput],
        *,
        per_prompt: Sequence[CallKeywords] | None = None,
        **options: Unpack[CallKeywords],
    ) -> Generator[tuple[int, Result], None, None]:
        """The same, but yield each prompt's index and result as its reply ends. All are checked before any runs."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise MlxspecError("generate_many takes a list of prompts. Put the prompt in a list, or use generate.")
        prompts = list(prompts)
        each = [CallKeywords()] * len(prompts) if per_prompt is None else per_prompt
        if len(each) != len(prompts) or not all(isinstance(own, Mapping) for own in each):
            raise OptionError("per_prompt", f"should have one dict of keywords for each of the {len(prompts)} prompts.")
        streams = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                streams.append(self._open(prompt, options | own))
            except MlxspecError as error:
                raise MlxspecError(f"prompts[{index}]: {error}") from error
        return self._results(streams)

    def clear_cache(self) -> None:
        """Forget earlier prompts, and free the memory that they take."""
        self._runner.clear_cache()

    def close(self) -> None:
        """Free the model. Calls that are running, and any later ones, raise `MlxspecError`."""
        self._stop_runner()
        self._loaded = None
        gc.collect()
        mx.clear_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    def _open(self, prompt: PromptInput, keywords: Mapping[str, Any]) -> ReplyStream:
        core = self._core
        changes = dict(keywords)
        toolset = Toolset.of(*(changes.pop(name, None) for name in ("tools", "tool_choice", "parallel_tool_calls")))
        if (images := changes.pop("images", None)) is not None:
            prompt = attached(prompt, images)
        options = core.defaults.updated(changes)
        core.require_possible(options)
        return core.open(prompt, options, toolset)

    def _results(self, streams: list[ReplyStream]) -> Generator[tuple[int, Result], None, None]:
        inbox: queue.SimpleQueue[tuple[int, Delivery]] = queue.SimpleQueue()

        def deliver(index: int, delivery: Delivery) -> None:
            inbox.put((index, delivery))

        calls = [Call(stream, partial(deliver, index)) for index, stream in enumerate(streams)]
        with self._runner.running(*calls):
            for _ in calls:
                index, delivery = inbox.get()
                result = self._received(calls[index], delivery).result
                assert result is not None
                yield index, result

    def _chunks(self, stream: ReplyStream) -> Generator[Chunk, None, None]:
        inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        call = Call(stream, inbox.put, is_streamed=True)
        with self._runner.running(call):
            while (chunk := self._received(call, inbox.get())).result is None:
                yield chunk
        yield chunk

    async def _async_chunks(
        self, prompt: PromptInput, keywords: Mapping[str, Any], is_streamed: bool
    ) -> AsyncGenerator[Chunk, None]:
        stream = await asyncio.to_thread(self._open, prompt, keywords)  # Templates and grammars would block the loop.
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        call = Call(stream, lambda delivery: loop.call_soon_threadsafe(inbox.put_nowait, delivery), is_streamed)
        with self._runner.running(call):
            while (chunk := self._received(call, await inbox.get())).result is None:
                yield chunk
        yield chunk

    def _received(self, call: Call, delivery: Delivery) -> Chunk:
        if isinstance(delivery, BaseException):
            raise delivery
        if delivery.result is None:
            self._runner.advance(call)
            return delivery
        parsed = _parsed(delivery.result, call.stream.request.options.json_schema)
        return replace(delivery, result=replace(delivery.result, parsed=parsed))


def load(
    model: Any,
    tokenizer: Any = None,
    *,
    draft_model: Any = None,
    method: str = "auto",
    draft_vocab: int | None = None,
    any_tokenizer: bool = False,
    backend: str = "auto",
    adapter_path: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
    head_bits: int | None = None,
    untuned: bool = False,
    max_context: int | None = None,
    dtype: str | None = None,
    **defaults: Unpack[ReplyKeywords],
) -> Engine:
    """Load a target and its drafter.

    `model` and `draft_model` are each a short name, a folder, a Hub id, or the (model, tokenizer) pair that
    `mlx_lm.load` returned, which is left unchanged. A known model brings its drafter with it. `dtype` casts the
    target's 16-bit weights to "float16" or "bfloat16". Other keywords become the defaults of `generate` and `stream`.
    """
    if tokenizer is not None and isinstance(model, str | os.PathLike):
        raise MlxspecError("The second argument is a loaded model's tokenizer. Name a drafter with draft_model=.")
    config = LoadConfig(
        model=model if tokenizer is None or isinstance(model, tuple) else (model, tokenizer),
        draft_model=draft_model,
        draft_vocab=draft_vocab,
        any_tokenizer=any_tokenizer,
        head_bits=head_bits,
        untuned=untuned,
        backend=backend,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
        max_context=max_context,
        dtype=dtype,
    )
    return Engine(open_core(resolve(config.updated(method=method, **defaults))))


def load_core(model: Any, **keywords: Any) -> EngineCore:
    """Load as `load` does, for benchmarks and tests, which work with the core itself."""
    return open_core(resolve(LoadConfig(model).updated(**keywords)))


def _parsed(result: Result, schema: dict[str, Any] | type[BaseModel] | None) -> Any:
    """A class's validators are the user's code, so this runs on the caller's thread."""
    if schema is None or result.tool_calls:
        return None
    if result.finish_reason == "length":
        log.warning("Result.parsed is None, as the reply was cut off. Raise max_tokens, or lower thinking_budget.")
        return None
    try:
        return json.loads(result.answer) if isinstance(schema, dict) else schema.model_validate_json(result.answer)
    except ValueError as error:
        message = f"The answer fits its schema, but its class refuses it: {brief(error)}. State the rule in the prompt."
        raise SchemaMismatchError(message, result.answer) from error
