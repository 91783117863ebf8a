"""Text as users save it."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mlxspec._decoding import decode

ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1, max_size=12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@given(text=ANY_TEXT)
def test_a_byte_order_mark_is_followed_and_removed(encoding, text):
    assert decode(("\ufeff" + text).encode(encoding)) == text


@given(text=ANY_TEXT)
@example("a")
@example("Ã©")
@example("GIF89a é")
@example("N\bNA\bAM\bME\bE")
@example("+AGE- ~{abc~} \x1b$B")
@example('<?xml version="1.0" encoding="koi8-r"?> é')
def test_valid_utf8_is_never_misread(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize(
    "text", ["é", "£5", "¿Qué?", "25°C", "\u201cnaïve\u201d \u2013 5 €", "x" * 5000 + "ß"], ids=len
)
def test_windows_1252_is_read(text):
    assert decode(text.encode("cp1252")) == text
