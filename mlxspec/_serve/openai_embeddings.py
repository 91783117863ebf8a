"""OpenAI's /v1/embeddings."""

import base64
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from .._embedding.stored import StoredEmbedder
from .._errors import MlxspecError
from .chat_request import Refusal
from .embedding_queue import EmbeddingJob
from .fields import HINTS, unknown_field
from .json_reader import JsonReader
from .protocol import body_fields

MAX_TEXTS = 2048  # This is OpenAI's limit.
MAX_CHARACTERS = 4_000_000
TOKEN_IDS = (
    "input has token ids, which are another tokenizer's and mean nothing to this model. Send text. "
    "In LangChain, give OpenAIEmbeddings check_embedding_ctx_length=False."
)


class EmbeddingsBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    input: str | list[Any]
    model: str | None = None  # There is one embedding model, and the reply names it.
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        with body_fields(data, JsonReader(), "input") as fields:
            return cls.model_validate(fields)

    @property
    def notices(self) -> list[str]:
        return [unknown_field(field) for field in self.model_extra or {} if field not in HINTS]

    def _texts(self) -> list[str]:
        texts = [self.input] if isinstance(self.input, str) else self.input
        if any(type(text) in (int, list) for text in texts):
            raise Refusal(400, TOKEN_IDS, "input")
        if not texts or not all(isinstance(text, str) for text in texts):
            raise Refusal(400, "input has to be a text or a list of texts.", "input")
        if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
            message = f"A request may have {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters. Send fewer at once."
            raise Refusal(400, message, "input")
        return texts

    def job(self, stored: StoredEmbedder) -> EmbeddingJob:
        dimensions = self.dimensions or stored.width
        if dimensions > stored.width:
            message = f"The embeddings of {stored.name} have {stored.width} dimensions. Ask for no more."
            raise Refusal(400, message, "dimensions")
        texts = self._texts()
        try:
            tokens = [stored.tokens(text, f"input[{number}]") for number, text in enumerate(texts)]
        except MlxspecError as error:
            raise Refusal(400, str(error), "input") from error
        return EmbeddingJob(tokens, dimensions)

    def answer(self, model: str, embeddings: list[np.ndarray], tokens: int) -> Iterator[str]:
        """The JSON comes a row at a time. All of it at once would keep other threads waiting for seconds."""
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        yield json.dumps({"object": "list", "model": model, "usage": usage, "data": []}).removesuffix("]}")
        for index, row in enumerate(embeddings):
            is_base64 = self.encoding_format == "base64"
            values = base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist()
            yield ("," if index else "") + json.dumps({"object": "embedding", "index": index, "embedding": values})
        yield "]}"
