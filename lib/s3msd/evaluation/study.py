"""Figure 5's human study: blind annotation pages for three raters, and the vote count."""

import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from s3msd.records import Post
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.images import encode_data_url, load_image
from s3msd.utils.io import (
    build_header,
    check_format,
    read_json,
    write_atomically,
    write_json,
)

RATERS = ("rater-1", "rater-2", "rater-3")
CONSENSUS = "consensus"
OUTCOMES = ("win", "tie", "loss")
ExplanationPair = tuple[Post, str, str]
"""A post, the first method's explanation, and the second's."""


def write_annotation_pages(
    directory: Path, methods: tuple[str, str], pairs: list[ExplanationPair], question: str
) -> None:
    """Write a page for each rater, and `key.json`, which raters must not see.

    `question` is what the posts' labels answer.
    """
    items = [
        {
            "item": hash_values(post.split, post.id, *texts)[:12],
            "split": post.split,
            "picture": encode_data_url(load_image(post.picture), 384),
            "caption": post.text,
            "label": post.label,
            "texts": texts,
        }
        for post, *texts in pairs
    ]
    key = build_header("study") | {"methods": methods, "items": items, "question": question}
    key["study"] = hash_values(key)
    write_json(directory / "key.json", key)
    for rater in RATERS:
        _write_page(directory, key, rater, _select_rated_items(key))


def count_votes(directory: Path, files: list[Path]) -> dict[str, Any]:
    """Return the first method's wins, ties and losses by majority, and inter-rater agreement.

    Write three-way splits to `consensus.html`. Include its saved votes in `files` to resolve them.
    """
    key_path = directory / "key.json"
    try:
        key = dict(read_json(key_path))
    except (OSError, ValueError, TypeError):
        raise InputError(
            f"{directory} has no valid key.json. Pass a directory in runs/<name>/comparisons/."
        ) from None
    check_format(key_path, key, "study")
    votes: dict[str, dict[str, str]] = {}
    for path in files:
        rater, rater_votes = _read_votes(path, key)
        if votes.setdefault(rater, rater_votes) is not rater_votes:
            raise InputError(f"{path} is a second file from {rater}. Pass one from each rater.")
    if missing := [rater for rater in RATERS if rater not in votes]:
        raise InputError(f"The file from {missing[0]} is missing.")

    rated = _select_rated_items(key)
    tallies = [Counter(votes[rater][item["item"]] for rater in RATERS) for item in rated]
    by_split = {item["split"]: dict.fromkeys(OUTCOMES, 0) for item in key["items"]}
    for item in filter(_is_identical, key["items"]):
        by_split[item["split"]]["tie"] += 1
    disputed = []
    unsettled_count = 0
    for item, tally in zip(rated, tallies, strict=True):
        outcome: str | None = tally.most_common(1)[0][0]
        if len(tally) == len(RATERS):
            disputed.append(item)
            outcome = votes.get(CONSENSUS, {}).get(item["item"])
        if outcome is None:
            unsettled_count += 1
        else:
            by_split[item["split"]][outcome] += 1
    if unsettled_count:  # Include resolved items, since the new votes file replaces the old one.
        _write_page(directory, key, CONSENSUS, disputed)
    result = {"methods": key["methods"], "splits": by_split, "unsettled": unsettled_count}
    return result | {"identical": len(key["items"]) - len(rated)} | _compute_agreement(tallies)


def _is_identical(item: dict[str, Any]) -> bool:
    """Return whether the explanations are equal. Such a pair is a tie, and is not rated."""
    return bool(item["texts"][0].split() == item["texts"][1].split())


def _select_rated_items(key: dict[str, Any]) -> list[dict[str, Any]]:
    return [item for item in key["items"] if not _is_identical(item)]


def _compute_agreement(tallies: list[Counter[str]]) -> dict[str, float | None]:
    """Return the fraction of rater pairs that agree, and Fleiss' κ."""
    if not tallies:
        return {"agreement": None, "fleiss_kappa": None}
    rater_count = len(RATERS)
    agreeing = sum(count * (count - 1) for tally in tallies for count in tally.values())
    observed = agreeing / (len(tallies) * rater_count * (rater_count - 1))
    totals = sum(tallies, Counter())
    chance = sum((count / (len(tallies) * rater_count)) ** 2 for count in totals.values())
    kappa = (observed - chance) / (1 - chance) if chance < 1 else None
    return {"agreement": observed, "fleiss_kappa": kappa}


def _is_first_on_left(key: dict[str, Any], rater: str, item: str) -> bool:
    return int(hash_values(key["study"], rater, item), 16) % 2 == 0


def _write_page(
    directory: Path, key: dict[str, Any], rater: str, items: list[dict[str, Any]]
) -> None:
    shuffled = [
        item | {"texts": item["texts"][:: 1 if _is_first_on_left(key, rater, item["item"]) else -1]}
        for item in random.Random(rater).sample(items, len(items))
    ]
    data = {
        "version": build_header("votes")["version"],
        "study": key["study"],
        "rater": rater,
        "items": shuffled,
    }
    data["question"] = key.get("question", "Its label:")  # Format version 1 stored none.
    template = Path(__file__).with_name("study.html").read_text(encoding="utf-8")
    page = template.replace("STUDY_DATA", json.dumps(data).replace("<", "\\u003c"))
    with write_atomically(directory / f"{rater}.html") as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def _read_votes(path: Path, key: dict[str, Any]) -> tuple[str, dict[str, str]]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Pass a file that a rater saved.")
    try:
        values = json.loads(path.read_bytes())
        study = values["study"]
        rater = values["rater"]
        sides = dict(values["votes"])
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{path} is not a rater's file. Save it again from the page.") from None
    check_format(path, values, "votes")
    if study != key["study"]:
        raise InputError(f"{path} belongs to another study. Pass the directory of its page.")
    votes = {}
    for rated_item in _select_rated_items(key):
        item = rated_item["item"]
        order = ("A", "tie", "B")[:: 1 if _is_first_on_left(key, rater, item) else -1]
        if sides.get(item) in order:
            votes[item] = OUTCOMES[order.index(sides[item])]
        elif rater != CONSENSUS:
            raise InputError(f"{path} has no vote on item {item}. Ask {rater} to finish the page.")
    return rater, votes
