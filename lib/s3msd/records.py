"""`Post` and `Response`, the records that every stage reads, and their serialization."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import regex
from pydantic import TypeAdapter
from scipy.special import expit, logsumexp

from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed, hash_file, hash_values
from s3msd.utils.images import Box
from s3msd.utils.io import read_jsonl, write_jsonl

SURROGATE = regex.compile(r"\p{Surrogate}")
WORD = regex.compile(r"(?V1)\p{lb=SA}{1,4}|[\w--[\p{lb=ID}\p{lb=SA}\p{VS}\u200d]]+|[\w&&\p{lb=ID}]")
"""In scripts without spaces, a word is one Chinese or Japanese character, or four Thai letters."""


class DetectedObject(NamedTuple):
    """One of the paper's visual entities."""

    label: str
    box: Box


Detections = list[tuple[DetectedObject, float]]
"""Objects, each with the detector's confidence."""


@dataclass(frozen=True, slots=True)
class Post:
    id: str
    split: str | None
    text: str
    label: int | None
    picture: str
    digest: str = ""
    """Hash of the image file, which keys the feature cache. Computed if omitted."""
    objects: tuple[DetectedObject, ...] = ()
    explanation: str = ""
    """A reference explanation, if the dataset has one. Self-training never reads it."""
    choices: tuple[str, ...] = ()
    """The ground-truth choice of each constrained turn, if known. Only the report reads it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", replace_surrogates(self.text))
        if self.picture and not self.digest:
            object.__setattr__(self, "digest", hash_file(Path(self.picture)))

    @property
    def input_hash(self) -> str:
        """Hash of all model inputs except the caption."""
        return self.digest


@dataclass(frozen=True, slots=True, kw_only=True)
class DescribedPost(Post):
    """For `caption-only`: the model reads `description` instead of the image."""

    description: str

    @property
    def input_hash(self) -> str:
        return hash_values(self.description)


@dataclass(frozen=True, slots=True, kw_only=True)
class PostWithDemonstration(Post):
    """For `retrieval`: `example` and its label precede the post in the prompt."""

    example: Post

    @property
    def input_hash(self) -> str:
        return hash_values(self.digest, self.example.digest, self.example.text, self.example.label)


def write_posts(path: Path, posts: Iterable[Post]) -> None:
    write_jsonl(path, "posts", map(asdict, posts))


def read_posts(path: Path) -> list[Post]:
    return TypeAdapter(list[Post]).validate_python(read_jsonl(path, "posts"))


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, as in a truncated emoji, which tokenizers reject."""
    return str(SURROGATE.sub("\ufffd", text))


def tokenize_words(text: str) -> list[str]:
    return list(WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def get_labels(posts: list[Post]) -> dict[str, int]:
    """Return labels by post id. Ids must be unique: responses and examples are keyed by them."""
    labels = {post.id: post.label for post in posts if post.label is not None}
    if len(labels) < len(posts) or set(labels.values()) != {0, 1}:
        raise InputError("Each post needs a unique id and a label, 0 or 1. Both labels must occur.")
    return labels


def sort_by_image(posts: Iterable[Post]) -> list[Post]:
    """Group posts by image, by first occurrence: hash order would vary with the PNG encoder."""
    groups = defaultdict(list)
    for post in posts:
        groups[post.digest].append(post)
    return [post for group in groups.values() for post in group]


def filter_split(posts: list[Post], split: str) -> list[Post]:
    return [post for post in posts if post.split == split]


def sample_validation_posts(posts: list[Post], post_count: int) -> list[Post]:
    """Sample the validation posts on which Eq. 8 is measured."""
    validation_posts = filter_split(posts, "valid")
    return sorted(validation_posts, key=lambda post: derive_seed("margin", post.id))[:post_count]


class ChoiceCombination(NamedTuple):
    """One choice for each constrained turn."""

    replies: tuple[str, ...]
    answer: int
    log_prob: float


@dataclass(frozen=True, slots=True)
class Response:
    """Eq. 1: an explanation and an answer for one post."""

    id: str
    iteration: int
    sample: int
    replies: tuple[str, ...]
    """The explanation, one string per turn of the prompt."""
    log_odds: float
    """Log-odds of "yes", before any guard."""
    answer: int
    cut: tuple[int, ...] = ()
    """Indices of the turns that `max_tokens` truncated."""
    options: tuple[ChoiceCombination, ...] = ()
    """All candidates for the last replies, if the prompt has choices."""

    @property
    def explanation(self) -> str:
        return " ".join(self.replies)

    @property
    def probability(self) -> float:
        return float(expit(self.log_odds))

    def append_reply(self, reply: str, is_truncated: bool = False) -> Self:
        truncated_turns = (*self.cut, len(self.replies)) if is_truncated else self.cut
        return replace(self, replies=(*self.replies, reply), cut=truncated_turns)

    def apply_combination(self, combination: ChoiceCombination) -> Self:
        generated = self.replies[: -len(combination.replies)]
        return replace(self, replies=generated + combination.replies, answer=combination.answer)

    def force_answer(self, answer: int) -> Self:
        """Return a copy with `answer`, and the most probable choices that imply it."""
        if matching := [option for option in self.options if option.answer == answer]:
            return self.apply_combination(max(matching, key=lambda option: option.log_prob))
        return replace(self, answer=answer)


def compute_log_odds(options: tuple[ChoiceCombination, ...]) -> float:
    no_log_prob = logsumexp([option.log_prob for option in options if option.answer == 0])
    yes_log_prob = logsumexp([option.log_prob for option in options if option.answer == 1])
    return float(yes_log_prob - no_log_prob)


RESPONSE_LIST = TypeAdapter(list[Response])


def write_responses(path: Path, responses: Iterable[Response]) -> None:
    write_jsonl(path, "responses", map(asdict, responses))


def read_responses(path: Path) -> list[Response]:
    return RESPONSE_LIST.validate_python(read_jsonl(path, "responses"))
