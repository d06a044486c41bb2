"""Detect a text file's encoding, reject ambiguous ones, and read the file line by line.

chardet alone is insufficient. On an entire table it scores the language, not the few non-ASCII
bytes, so it misdecodes English posts from Chinese Windows, and UTF-8 with one corrupt byte.
"""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import chardet

from s3msd.utils.errors import InputError, UnknownEncodingError

WINDOWS_CODE_PAGES = [
    *(f"cp125{digit}" for digit in range(8)),
    "cp874",
    "cp932",
    "gb18030",
    "cp949",
    "big5",
]
"""The code pages in which Excel saves a plain CSV file."""
MIN_CONFIDENCE_RATIO = 2
MIN_CONFIDENCE = 0.03
"""chardet's confidence is low even when it is correct, so the ratio to the runner-up decides."""
SAMPLE_LINES = 2000
MAX_LINE_LENGTH = 20_000_000


def detect_encoding(path: Path, fallback: str | None = None) -> str:
    """Return the file's Unicode encoding, else `fallback`, else an unambiguous code page."""
    try:
        fallback = fallback and codecs.lookup(fallback).name
    except LookupError:
        raise InputError(f"data.encoding: {fallback!r} is not a known encoding.") from None
    with path.open("rb") as file:
        initial_guess = str(chardet.detect(file.read(4096))["encoding"]).lower()
    if initial_guess.startswith(("utf-16", "utf-32")):
        return initial_guess

    invalid_lines: dict[int, str] = {}
    valid_count = 0
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as text:
        for line_number, line in enumerate(iter(partial(text.readline, 100_000), ""), 1):
            if line.isascii():
                continue
            if not re.search("[\udc80-\udcff]", line):
                valid_count += 1
            elif len(invalid_lines) < SAMPLE_LINES:
                invalid_lines[line_number] = line
        if not invalid_lines:
            return "utf-8"
        text.seek(0)
        sample = "".join([*invalid_lines.values(), *filter(str.isascii, islice(text, 100))])
    is_corrupt_utf_8 = valid_count >= len(invalid_lines)
    detected = fallback or (
        not is_corrupt_utf_8 and _detect_code_page(sample.encode(errors="surrogateescape"))
    )
    if not detected:
        raise UnknownEncodingError(
            f"{path}, line {min(invalid_lines)}: this is not valid utf-8, and its encoding is "
            'ambiguous. Save the file as UTF-8 ("CSV UTF-8" in Excel).'
        )
    return detected


def _detect_code_page(sample: bytes) -> str | None:
    candidates = chardet.detect_all(
        sample, True, include_encodings=WINDOWS_CODE_PAGES, prefer_superset=True
    )
    best, *others = candidates
    if not best["encoding"]:
        return None
    name = codecs.lookup(best["encoding"]).name
    text = sample.decode(name, "replace")
    # Ignore code pages that decode to the same text.
    alternatives = [
        other for other in others if sample.decode(other["encoding"] or name, "replace") != text
    ]
    is_unambiguous = all(
        best["confidence"] > MIN_CONFIDENCE_RATIO * other["confidence"] for other in alternatives
    )
    return (
        name
        if is_unambiguous and (best["confidence"] > MIN_CONFIDENCE or name == "cp1252")
        else None
    )


def read_lines(path: Path, encoding: str, limit: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """Yield lines with their line endings. U+0085 and U+2028 do not end a line."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            for line_number, line in enumerate(iter(partial(file.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise InputError(
                        f"{path}, line {line_number}: the line is over the limit of {limit:,} "
                        "characters. Remove it, or put each post on a separate line."
                    )
                yield line.lstrip("\ufeff").rstrip("\x1a")
    except UnicodeError:
        raise InputError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None
