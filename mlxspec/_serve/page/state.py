"""The server's state, as the page shows it. It has counts and settings, and no text of any client's.

The HTTP thread reads it while the worker runs, so it takes only what the worker has published.
"""

import time
from collections.abc import Iterable
from dataclasses import asdict

import mlx.core as mx

from ..._engine.core import EngineCore
from ..chat_request import Json
from ..models import ServedModel
from ..pace import Pace
from ..pending import PendingReply
from ..served_reply import Standing
from ..worker import Worker

# These fields of a request can be set in the page. Each has the option that gives the server's value.
SETTINGS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "max_tokens": "max_tokens",
    "thinking_budget": "thinking_budget",
}
TOKEN_KINDS = ("prompt", "cached", "written", "drafted", "accepted")


def state(worker: Worker, pace: Pace, pending: Iterable[PendingReply]) -> Json:
    metrics = worker.metrics
    tokens = {kind: metrics.read(metrics.tokens, kind=kind) for kind in TOKEN_KINDS}
    return {
        "models": [_model(worker, model) for model in worker.pool.models],
        "memory": {
            "limit": worker.memory.limit,
            "used": mx.get_active_memory(),
            "weights": sum(model.nbytes for model in worker.pool.models if model.loaded),
        },
        "cache": {"bytes": metrics.read(metrics.cache_bytes), "conversations": metrics.read(metrics.cache_entries)},
        "tokens": tokens,
        "speeds": pace.speeds(),
        "requests": [_request(worker, each) for each in pending],
    }


def _model(worker: Worker, model: ServedModel) -> Json:
    loaded = model.loaded
    return {
        "id": worker.pool.id_of(model),
        "bytes": model.nbytes,
        "context": min(model.context_length, 2**31 - 1),
        "sees": model.can_see,
        "loaded": loaded and _loaded(loaded.core),
    }


def _loaded(core: EngineCore) -> Json:
    options = core.defaults
    if options.sampling == "model":
        options = options.with_recommended(core.recommended_sampling)
    return {
        "drafters": [{"name": method.name, "bytes": method.size} for method in core.active_methods(options)],
        "reasons": core.prompts.has_template and core.prompts.template.family.reasoning is not None,
        "learning": core.learner and asdict(core.learner.report),
        "settings": {field: getattr(options, name) for field, name in SETTINGS.items()},
    }


def _request(worker: Worker, pending: PendingReply) -> Json:
    reply = pending.reply
    standing = reply.standing if reply else Standing()
    return {
        "id": pending.id,
        "route": pending.route,
        "model": worker.pool.id_of(pending.model),
        "seconds": time.monotonic() - pending.arrival,
        "status": standing.status.name.lower(),
        "prompt": len(reply.request.prompt) if reply else 0,
        "read": standing.prefilled,
        "written": standing.written,
    }
