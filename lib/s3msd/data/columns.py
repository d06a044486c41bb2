"""Match a table's columns to roles by name."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from s3msd.utils.errors import InputError

COLUMN_ALIASES = {
    "id": "id, post id, tweet id, image id, img id, uid, pid",
    "picture": "picture, image, img, photo, picture path, image path, img path, photo path, "
    "image file, image name, file name, file path, file, path, images, pictures, image id, img id",
    "text": "text, caption, tweet, tweet text, post text, sentence, post, content, title",
    "label": "label, sarcastic, is sarcastic, sarcasm, is sarcasm, metaphor occurrence, "
    "labels, class, target",
    "split": "split, set, subset, partition",
    "boxes": "boxes",
    "explanation": "explanation",
    "choices": "true choices",
    "prediction": "prediction, predicted, pred",
    "probability": "probability",
    "iteration": "iteration",
}
"""Each role's column names in priority order. Case, spaces and punctuation are ignored.

The image column is detected from its cells, so its aliases only break ties.
"""
SCORING_ROLES = ("id", "label", "split", "prediction", "probability", "iteration")


def normalize_name(name: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def _list_aliases(role: str) -> list[str]:
    return list(map(normalize_name, COLUMN_ALIASES[role].split(",")))


def match_columns(header: Sequence[object], column_mapping: Mapping[str, str]) -> dict[str, int]:
    """Return each role's column index. `column_mapping` takes precedence over the aliases."""
    names = [normalize_name(name) for name in header]
    mapped_names = {normalize_name(name) for name in column_mapping.values()}
    column_indices = {}
    for role in COLUMN_ALIASES:
        candidates = [name for name in _list_aliases(role) if name not in mapped_names]
        if role in column_mapping:
            candidates.insert(0, normalize_name(column_mapping[role]))
        for name in candidates:
            if name in names:
                column_indices[role] = names.index(name)
                break
    return column_indices


def get_alias_rank(role: str, name: str) -> int:
    """Return the 1-based priority of `name` among the aliases of `role`, or 0 if it is absent."""
    aliases = _list_aliases(role)
    return aliases.index(normalize_name(name)) + 1 if normalize_name(name) in aliases else 0


def find_conflicting_columns(
    header: Sequence[str], column_indices: Mapping[str, int], column_mapping: Mapping[str, str]
) -> list[tuple[str, int]]:
    """Return (role, index) for each unused column that is named by an unmapped role's alias."""
    roles = [
        role
        for role in ("label", "prediction", "split", "text")
        if role in column_indices and role not in column_mapping
    ]
    return [
        (role, index)
        for role in roles
        for index, name in enumerate(header)
        if index not in column_indices.values() and get_alias_rank(role, name)
    ]


def is_header(
    cells: Sequence[object], column_mapping: Mapping[str, str], required_column: str
) -> bool:
    return required_column in match_columns(cells, column_mapping) and sum(map(bool, cells)) > 1


def find_columns(
    path: Path, header: Sequence[object], column_mapping: Mapping[str, str], required_column: str
) -> dict[str, int]:
    """Return the result of `match_columns`, or raise if a column is missing or duplicated."""
    column_indices = match_columns(header, column_mapping)
    missing_roles = [
        role for role in [*column_mapping, required_column] if role not in column_indices
    ]
    # A test table may have no labels. `read_rows` checks the other splits.
    if required_column != "label" and "label" in missing_roles:
        missing_roles.remove("label")
    if required_column != "prediction" and not {"picture", "id"} & column_indices.keys():
        missing_roles.append("picture")
    if missing_roles:
        role = missing_roles[0]
        name_clause = f" named {column_mapping[role]!r}" if role in column_mapping else ""
        column_list = ", ".join(repr(str(name)[:30]) for name in header[:12] if name) or "none"
        hint = f"Name the correct one in data.columns.{role} (--column {role}=NAME for `s3msd`)."
        if required_column == "prediction":
            hint = "Rename the correct one."
        elif role == "picture" and not name_clause:
            hint += " If the images are in another directory, set data.pictures (--pictures)."
        raise InputError(
            f"{path} has no {role} column{name_clause}. Its columns are: {column_list}. {hint}"
        )
    if required_column == "prediction":  # Scoring ignores the other roles, even if duplicated.
        column_indices = {
            role: index for role, index in column_indices.items() if role in SCORING_ROLES
        }
    names = list(map(normalize_name, header))
    for role, index in column_indices.items():
        is_optional = required_column == "prediction" and role in ("id", "probability")
        if not is_optional and names.count(names[index]) > 1:
            raise InputError(f"{path} has two columns named {header[index]!r}. Rename one.")
    return column_indices
