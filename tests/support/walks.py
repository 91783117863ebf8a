"""Replies that are written token by token under the rules of a request, with no model."""

import random
from functools import cache

import numpy as np
import pytest

from mlxspec._chat.grammar.demands import Demands
from mlxspec._chat.rules import ReplyRules
from mlxspec._options import Options
from support.dialects import model

DIGITS = set(b"0123456789")
EXPONENTS = set(b"eE")
QUESTION = [{"role": "user", "content": "Go."}]


@cache
def _rules(chat):
    return ReplyRules(chat.prompts, chat.size, chat.size, chat.ends)


@cache
def _tokens(chat, text):
    return chat.tokenizer.encode(text, add_special_tokens=False)


class Walk:
    """A reply that is written under the rules of a request."""

    def __init__(self, name, demands=Demands(), **settings):  # noqa: B008
        self.chat = model(name)
        self.demands = demands
        options = Options().updated(settings)
        self.prompt = self.chat.encode(QUESTION, demands.tools, **settings)
        rules = _rules(self.chat)
        self.forbidden = rules.forbidden_tokens(self.prompt, options, demands)
        self.constraint = rules.constraint(self.prompt, options, demands)
        self.tokens = []

    def allowed(self):
        row = self.constraint.allowed([]).copy() if self.constraint else np.ones(self.chat.size, bool)
        row[self.forbidden] = False
        return row

    def add(self, token):
        self.tokens.append(token)
        if self.constraint:
            self.constraint.advance([token])

    def takes(self, text):
        """Whether the text may come next. It is added as far as it may."""
        for token in _tokens(self.chat, text):
            if not self.allowed()[token]:
                return False
            self.add(token)
        return True

    def takes_turn(self, content, calls):
        turn = self.chat.turn("Hm." if self.chat.dialect.reasons else "", content, calls)
        if self.prompt.in_reasoning:
            opened = turn.lstrip().startswith("<think>")
            turn = turn.lstrip().removeprefix("<think>") if opened else f"Hm.</think>{turn}"
        return self.takes(turn) and self.allowed()[self.chat.ends].all()

    def finish_at_random(self, seed):
        rng = random.Random(seed)
        for _ in range(3000):
            row = self.allowed()
            if row[self.chat.ends].any():
                return self.reply()
            if rng.random() < 0.7 and self._closes(rng):
                continue
            choices = np.flatnonzero(row).tolist()
            if self.tokens[-1:] and self.tokens[-1] in DIGITS:  # An exponent that is chosen at random soon overflows.
                choices = [token for token in choices if token not in EXPONENTS] or choices
            markers = [token for token in choices if token >= 256]
            self.add(rng.choice(markers if markers and rng.random() < 0.3 else choices))  # Markers end strings.
        pytest.fail(f"The reply does not end: {self.text()}")

    def _closes(self, rng):
        """Writes something that ends a value, if anything may. Chance alone would take too long."""
        closer = rng.choice(['"', "]", "}", getattr(self.chat.prompts.template.family, "value_closer", '"')])
        tokens = _tokens(self.chat, closer)
        if not all(self.constraint.allowed(tokens[:count])[token] for count, token in enumerate(tokens)):
            return False
        for token in tokens:
            self.add(token)
        return True

    def text(self):
        return self.chat.tokenizer.decode(self.tokens)

    def reply(self):
        settings = {"in_reasoning": self.prompt.in_reasoning, "json_answer": self.demands.schema is not None}
        return self.chat.parse(self.text(), self.demands.tools, [50], **settings)
