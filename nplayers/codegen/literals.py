"""Numbers and arrays as C."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nplayers.autograd.backend import Array

from .schedule import Double, Word

_WORDS_A_LINE, _LINES_A_PIECE = 9, 1 << 16
_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)

ARRAY_MACROS = """\
/* Each number is one wide character of a string, which holds its 32 bits. Compilers read that
 * many times sooner than a list of numbers, and in a fraction of the memory. */
#pragma GCC diagnostic ignored "-Woverlength-strings"
#if __SIZEOF_WCHAR_T__ == 4
#define BITS L""
typedef __WCHAR_TYPE__ character;
#else
#define BITS U""
typedef __CHAR32_TYPE__ character;
#endif
#define NUMBERS(type, count) \\
    static const __attribute__((aligned(64))) \\
    union { character bits[count + 1]; type at[count]; }
"""


def literal(value: Any) -> str:
    """A number, a word, or a nested list of them as an initialiser. None is NULL."""
    if value is None:
        return "NULL"
    if isinstance(value, Word):
        return value
    if isinstance(value, list | tuple):
        return f"{{{', '.join(map(literal, value))}}}"
    if isinstance(value, Double):
        return float.__repr__(value)
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(
            str(single), f"{single!s}f"
        )
    return str(int(value))


def array_definition(name: str, content: Array) -> Iterator[str]:
    """A constant array, in pieces. Its numbers are `name.at`, and it needs `ARRAY_MACROS`."""
    kind = "float" if content.dtype.kind == "f" else "int32_t"
    yield f"\nNUMBERS({kind}, {content.size}) {name} = {{BITS\n"
    words = content.reshape(-1).view(np.uint32)
    whole = len(words) - len(words) % _WORDS_A_LINE
    for start in range(0, whole, _WORDS_A_LINE * _LINES_A_PIECE):
        end = min(start + _WORDS_A_LINE * _LINES_A_PIECE, whole)
        yield _lines(words[start:end].reshape(-1, _WORDS_A_LINE))
    yield (_lines(words[None, whole:]) if whole < len(words) else "") + "};\n"


def _lines(words: Array) -> str:
    """Each row as a line that holds one string of escapes."""
    escapes = np.empty((*words.shape, 10), np.uint8)
    escapes[..., :2] = np.frombuffer(b"\\x", np.uint8)
    for place in range(8):
        escapes[..., 2 + place] = _DIGITS[(words >> (28 - 4 * place)) & 15]
    lines = np.full((len(words), escapes[0].size + 3), ord('"'), np.uint8)
    lines[:, 1:-2], lines[:, -1] = escapes.reshape(len(words), -1), ord("\n")
    return lines.tobytes().decode("ascii")
