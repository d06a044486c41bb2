"""Eq. 2 and 4: the training sets of one iteration, selected from the responses so far."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from s3msd import guards
from s3msd.config.settings import Settings
from s3msd.records import DetectedObject, Post, Response, get_labels
from s3msd.utils.hashing import derive_seed
from s3msd.utils.io import read_jsonl, write_jsonl


@dataclass(frozen=True)
class PerturbedImage:
    """The dispreferred image of Eq. 7."""

    picture: str
    digest: str
    target: DetectedObject | None
    """The key object, unless the perturbation needs none."""
    in_caption: bool


@dataclass(frozen=True)
class Example:
    """One post's training data."""

    right: Response
    kept: bool
    """Whether the post is in the self-training set."""
    wrong: Response | None = None
    """Present in the self-calibration set."""
    noised: PerturbedImage | None = None
    """Present in the self-focusing set."""
    labelled: bool = True
    """False for a reference from another dataset, whose answer is an input, not a target."""

    @property
    def stratum(self) -> int:
        """The key that batches are stratified by: the answer and `kept`."""
        return 2 * self.kept + self.right.answer


def build_self_training_set(
    history: Iterable[Response], labels: Mapping[str, int], iteration: int, pool: bool = False
) -> dict[str, Response]:
    """Eq. 2: select this iteration's correct responses, the latest for each post.

    With `pool`, earlier iterations' responses are candidates too, which departs from Eq. 2.
    """
    return {
        response.id: response
        for response in _sort_history(history, iteration)
        if (pool or response.iteration == iteration) and response.answer == labels[response.id]
    }


def build_self_calibration_set(
    history: Iterable[Response], labels: Mapping[str, int], iteration: int
) -> dict[str, tuple[Response, Response]]:
    """Eq. 4: select the latest correct and incorrect response of each post that has both."""
    correct = {}
    incorrect = {}
    for response in _sort_history(history, iteration):
        if response.answer == labels[response.id]:
            correct[response.id] = response
        else:
            incorrect[response.id] = response
    return {id_: (correct[id_], incorrect[id_]) for id_ in correct if id_ in incorrect}


def training_sets(
    posts: list[Post], settings: Settings, iteration: int, history: list[Response], seed: int = 0
) -> list[Example]:
    """Eq. 2 and 4: build both sets, apply the guards, and return one example per post."""
    labels = get_labels(posts)
    if settings.prompt.has_sampled_explanation:
        unhinted = drop_hinted_responses(history, settings)
        latest = [response for response in unhinted if response.iteration == iteration]
        guards.check_explanation_collapse(latest, settings.prompt, settings.guards)
    usable = guards.drop_caption_copies(history, posts, settings)
    unhinted_set = build_self_training_set(
        drop_hinted_responses(usable, settings), labels, iteration
    )
    guards.check_label_collapse(unhinted_set, labels, settings.guards)

    correct = build_self_training_set(usable, labels, iteration, settings.bootstrap.pool)
    selected = guards.apply_filters(
        correct, {post.id: post for post in posts}, guards.get_filters(settings)
    )
    if settings.guards.balance:
        selected = guards.balance_classes(selected, labels, derive_seed(seed, iteration))
    examples = merge_training_sets(selected, build_self_calibration_set(usable, labels, iteration))
    if settings.losses.get("labels"):
        return add_labeled_examples(examples, history, labels)
    return examples


def drop_hinted_responses(history: Iterable[Response], settings: Settings) -> list[Response]:
    """Return the responses of Eq. 1, without the retries that were conditioned on the label."""
    return [response for response in history if response.sample < settings.bootstrap.samples]


def merge_training_sets(
    selected: dict[str, Response], ambiguous: dict[str, tuple[Response, Response]]
) -> list[Example]:
    """Return one example per post. A post in both sets has the same correct response in each."""
    examples = {id_: Example(correct, kept=True) for id_, correct in selected.items()}
    for id_, (correct, incorrect) in ambiguous.items():
        examples[id_] = Example(correct, id_ in selected, incorrect)
    return [examples[id_] for id_ in sorted(examples)]


def add_labeled_examples(
    examples: list[Example], history: Iterable[Response], labels: Mapping[str, int]
) -> list[Example]:
    """Add the remaining posts, each with its latest explanation and its label."""
    latest = {response.id: response for response in history}
    ids = sorted(latest.keys() - {example.right.id for example in examples})
    return examples + [Example(latest[id_].force_answer(labels[id_]), kept=False) for id_ in ids]


def build_supervised_examples(posts: Iterable[Post], with_explanations: bool) -> list[Example]:
    """Build examples from the labels, and optionally the reference explanations."""
    examples = []
    for post in posts:
        if with_explanations and not post.explanation.strip():
            continue
        replies = (post.explanation,) if with_explanations else ()
        examples.append(Example(Response(post.id, 1, 0, replies, 0, post.label or 0), kept=True))
    return examples


def build_joint_examples(posts: Iterable[Post], references: Iterable[Post]) -> list[Example]:
    """Section 3.3: combine the labels of `posts` with the explanations of `references`."""
    labeled = build_supervised_examples(posts, with_explanations=False)
    explained = build_supervised_examples(references, with_explanations=True)
    examples = [replace(example, kept=False) for example in labeled]
    return examples + [replace(example, labelled=False) for example in explained]


def write_examples(path: Path, examples: Iterable[Example]) -> None:
    write_jsonl(path, "examples", map(asdict, examples))


def read_examples(path: Path) -> list[Example]:
    return TypeAdapter(list[Example]).validate_python(read_jsonl(path, "examples"))


def _sort_history(history: Iterable[Response], iteration: int) -> list[Response]:
    responses = (response for response in history if response.iteration <= iteration)
    return sorted(responses, key=lambda response: (response.iteration, response.sample))
