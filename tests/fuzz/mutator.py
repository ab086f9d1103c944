"""Damage to a valid input. Most of it keeps the syntax, so that it reaches the code behind it."""

import gzip
import re

_NUMBER = re.compile(rb"\d+(?:\.\d+)?")
_QUOTED = re.compile(rb'(?<=")[^"\n,:{}]+(?=")')
_VALUE = re.compile(rb'(?<=[:=\[,]) ?(?:"[^"\n]*"(?!:)|\[[^\[\]]*\]|\{[^{}]*\}|[\w.+-]+)')
_TOKEN = re.compile(rb"\w+|\W")
_LINE = re.compile(rb"[^\n]*\n")

_NUMBERS = (
    *(b"0", b"1", b"-1", b"00", b"0.0", b"0x", b"1,5", b"255", b"65535", b"999999999"),
    *(b"%d" % 2**bits for bits in (31, 32, 63, 64)),
    *(b"9" * digits for digits in (19, 30, 400, 4000, 5000)),
    *(b"1e308", b"1e999", b"1e-320", b"nan", b"inf", b"NaN", b"-Infinity"),
    *("²".encode(), "٣".encode()),
)
_TEXTS = (
    *(b"", b" ", b"\0", b"\xff", b"\x1b[2J", b"%s", b"{0}", b"[/x]", b"x" * 300),
    *(rb"\ud800", rb"\u0000", rb"\n", rb"\xff", "é".encode(), "\ufeff".encode()),
)
_VALUES = (
    b"null",
    b"true",
    b'""',
    b'"x"',
    b"[]",
    b"{}",
    b"[null]",
    b"[[]]",
    b'{"":0}',
    b"0",
    b"-1",
)
_MARKS = tuple(bytes([mark]) for mark in b"\n\r\t \"'\\,;:=.-+[]{}()<>$#^/*&")
_FLOODS = (b" ", b"\n", b"9", b"a", b"[", b'{"a":', b"a.", b"\\\n", b"/", b"<a>", b"\0")
_FLOOD_BYTES = 200_000  # a pattern that is quadratic in this many runs into the cap on time
_ENCODINGS = ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")


def mutate(seed, chance):
    """Return `seed` with one or a few kinds of damage, which `chance` alone decides."""
    data = seed
    for _ in range(chance.choice((1, 1, 1, 2, 3, 8))):
        (damage,) = chance.choices(list(_WEIGHTS), _WEIGHTS.values())
        data = damage(data, chance)
    # These come last, since a second flood would multiply the first.
    if chance.random() < 0.08:
        data = _flood(data, chance)
    if chance.random() < 0.04:
        data = _saved_otherwise(data, chance)
    return data


def _swap(data, chance, pattern, replacements):
    """Replace one match by what `replacements` offers for it."""
    matches = list(pattern.finditer(data))
    if not matches:
        return data
    found = chance.choice(matches)
    return data[: found.start()] + chance.choice(replacements(found[0])) + data[found.end() :]


def _odd_number(data, chance):
    return _swap(data, chance, _NUMBER, lambda _: _NUMBERS)


def _odd_text(data, chance):
    pattern = _QUOTED if b'"' in data else _TOKEN
    return _swap(data, chance, pattern, lambda old: (*_TEXTS, *(old + each for each in _TEXTS)))


def _other_type(data, chance):
    return _swap(data, chance, _VALUE, lambda _: _VALUES)


def _other_word(data, chance):
    return _swap(data, chance, _TOKEN, lambda _: _TOKEN.findall(data))


def _stray_mark(data, chance):
    return _swap(data, chance, _TOKEN, lambda old: (*_MARKS, *(old + each for each in _MARKS)))


def _other_line(data, chance):
    other = chance.choice(data.split(b"\n")) + b"\n"
    return _swap(data, chance, _LINE, lambda old: (b"", old * 2, old * 50, old[:-1], other))


def _noise(data, chance):
    at = chance.randint(0, len(data))
    return data[:at] + chance.randbytes(chance.randint(0, 4)) + data[at + chance.randint(0, 4) :]


def _cut(data, chance):
    at = chance.randint(0, len(data))
    return chance.choice((data[:at], data[:at], data[at:], data[:at] + data))


def _flood(data, chance):
    at = chance.choice([0, *(found.end() for found in _TOKEN.finditer(data))])
    before = data[max(at - chance.choice((1, 2, 4, 12)), 0) : at] or b" "
    unit = chance.choice((before, chance.choice(_FLOODS)))
    return data[:at] + unit * (_FLOOD_BYTES // len(unit)) + data[at:]


def _saved_otherwise(data, chance):
    saved = chance.choice(
        (
            gzip.compress(data, mtime=0),
            data.replace(b"\n", b"\r\n"),
            data.decode(errors="replace").encode(chance.choice(_ENCODINGS)),
        )
    )
    return chance.choice((saved, _noise(saved, chance), _cut(saved, chance)))


_WEIGHTS = {
    _odd_number: 6,
    _odd_text: 4,
    _other_type: 3,
    _other_word: 3,
    _stray_mark: 2,
    _other_line: 2,
    _noise: 1,
    _cut: 1,
}
