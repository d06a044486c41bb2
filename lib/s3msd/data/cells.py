"""Parse a cell as an id, a caption, a label, a split or a list of boxes."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress

from pydantic import TypeAdapter

from s3msd.data.columns import normalize_name
from s3msd.records import DetectedObject, replace_surrogates
from s3msd.utils.errors import InputError

MAX_CAPTION_LENGTH = 1_000_000
POSITIVE_LABELS = ["sarcastic", "sarcasm", "ironic", "metaphor", "metaphorical"]
LABELS = {
    **dict.fromkeys(["yes", "y", "true", *POSITIVE_LABELS], 1),
    **dict.fromkeys(["no", "n", "false", "literal"], 0),
    **{negation + word: 0 for negation in ("not", "non", "no") for word in POSITIVE_LABELS},
}
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validate", "validation", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
    "shift": "shift",
}
_OBJECTS_ADAPTER = TypeAdapter(tuple[DetectedObject, ...])


def parse_text(cell: object) -> str:
    """Return `cell` as a spreadsheet displays it. Only None and NaN are empty: `NA` is text."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and abs(cell) >= 1e15:
        return f"{cell:.5E}"
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return replace_surrogates(str(cell))


def parse_id(cell: object) -> str:
    text = parse_text(cell).strip()
    if re.fullmatch(r"\d([.,]\d+)?[Ee]\+\d+", text):
        raise InputError(
            f"a spreadsheet rounded the id to {text}; export the table again from the original "
            "data, with the id column formatted as text"
        )
    return text


def parse_caption(cell: object) -> str:
    if isinstance(cell, list | dict | bytes):
        raise InputError(
            "the caption is a conversation, a list or a nested record; use a table with one row "
            "per post, and the caption as one string"
        )
    text = parse_text(cell)
    if text in ("#NAME?", "#VALUE!", "#REF!", "#N/A", "#DIV/0!", "#NUM!", "#NULL!"):
        raise InputError(f"a spreadsheet replaced the caption with {text}; restore it as text")
    if len(text) > MAX_CAPTION_LENGTH:
        raise InputError(
            f"the caption is over the limit of {MAX_CAPTION_LENGTH:,} characters; truncate it"
        )
    return re.sub("\r\n?", "\n", text)


def parse_image_reference(cell: object) -> bytes | str:
    """Return the image's bytes or path."""
    if isinstance(cell, str) and re.fullmatch(r"\[.{0,100000}\]", cell.strip()):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # A list in a CSV file. NumPy writes it without commas.
            cell = ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ",", cell.strip()))
    if isinstance(cell, list):
        if len(cell) > 1:
            raise InputError(f"the row has {len(cell)} images, and a post takes one; keep one")
        cell = cell[0] if cell else None
    if isinstance(cell, dict):  # The `Image` feature of Hugging Face `datasets`.
        if not cell.keys() & {"bytes", "path", "url"}:
            raise InputError("the image cell is a nested record; replace it with the image path")
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    return cell if isinstance(cell, bytes) else parse_id(cell)


def normalize_label(cell: object) -> str:
    """Return a key that is equal for `1.0` and `1`, and for `Very twisted` and `very_twisted`."""
    text = unicodedata.normalize("NFKC", parse_text(cell)).strip()
    if integer_match := re.fullmatch(r"(-?\d+)([.,]0+)?([eE]\+0+)?", text):
        return integer_match[1]
    is_alphabetic = re.fullmatch(r"[\W_]*[^\W\d_][^?]*", text)
    return normalize_name(text) if is_alphabetic else text.casefold()


def build_label_mapping(custom_labels: Mapping[str, Iterable[object]]) -> dict[str, int]:
    """Return the default mapping, overridden by `custom_labels`: `{"yes": [...], "no": [...]}`."""
    negatives, positives = (
        set(map(normalize_label, custom_labels.get(word, []))) for word in ("no", "yes")
    )
    if conflicts := negatives & positives:
        raise InputError(f"data.labels: {min(conflicts)!r} cannot mean both yes and no.")
    return {"0": 0, "1": 1, **LABELS} | dict.fromkeys(negatives, 0) | dict.fromkeys(positives, 1)


def parse_label(
    cell: object, label_mapping: Mapping[str, int], hint: str = "use 1 or 0"
) -> int | None:
    key = normalize_label(cell)
    if key and key not in label_mapping:
        raise InputError(f"unknown label {parse_text(cell).strip()[:40]!r}; {hint}")
    return label_mapping.get(key)


def normalize_split(cell: object) -> str | None:
    """Return the canonical split name, or the cell's text if the split is unknown."""
    text = parse_text(cell).strip()
    return SPLITS.get(normalize_name(text), text or None)


def infer_split(name: str) -> str | None:
    """Return the split in a name such as `val_df`, `MyCorpusTrain` or `test-00000`."""
    words = (word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    splits = {SPLITS[word] for word in words if word in SPLITS}
    return splits.pop() if len(splits) == 1 else None


def parse_split(cell: object) -> str | None:
    split = normalize_split(cell)
    if split and split not in SPLITS:
        raise InputError(f"unknown split {split[:40]!r}; use train, valid, test or shift")
    return split


def parse_boxes(cell: object) -> tuple[DetectedObject, ...]:
    try:
        if not parse_text(cell).strip():
            return ()
        items = cell if isinstance(cell, list) else json.loads(str(cell))
        objects = _OBJECTS_ADAPTER.validate_python(
            [(str(item["label"]), item["box"]) for item in items]
        )
        if all(0 <= x0 < x1 <= 1 and 0 <= y0 < y1 <= 1 for _, (x0, y0, x1, y1) in objects):
            return objects
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise InputError(
        'the boxes are invalid; write [{"label": "dog", "box": [left, top, right, bottom]}] '
        "with fractions from 0 to 1"
    )
