"""A language of eight letters in which each letter follows from the two before it."""

import numpy as np

LETTERS = list(b"abcdefgh")
SIZES = {"num_hidden_layers": 2, "full_attention_interval": 2, "intermediate_size": 128}
SIZES |= {"num_attention_heads": 1, "num_key_value_heads": 1}
# Each column is a permutation, so texts run in long cycles and never settle on one letter.
_NEXT = np.stack([np.random.RandomState(column).permutation(LETTERS) for column in range(len(LETTERS))], axis=1)


def text(first, second, length):
    tokens = [int(first), int(second)]
    while len(tokens) < length:
        tokens.append(int(_NEXT[tokens[-2] - LETTERS[0], tokens[-1] - LETTERS[0]]))
    return tokens
