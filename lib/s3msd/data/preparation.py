"""Prepare loaded posts for a run: assign, subsample and validate the splits."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import pandas as pd

from s3msd.data import deduplication
from s3msd.data.loading import LoadedDataset, SkippedRow
from s3msd.records import Post, filter_split
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed

SPLITS = ("train", "valid", "test", "shift")
OFFICIAL_COUNTS = {
    "MMSD2.0": {"train": (9576, 10240), "valid": (1042, 1368), "test": (1037, 1372)},
    "RedEval": {"test": (395, 609)},
    "MORE": {"train": (2983, 0), "valid": (175, 0), "test": (352, 0)},
}
"""Positive and negative post counts, from the paper's Table 1 and from MORE's authors."""


def drop_unlabeled(dataset: LoadedDataset, max_skipped_fraction: float) -> LoadedDataset:
    """Drop unlabeled posts. They count as skipped, unless their entire split is unlabeled."""
    labeled_splits = {post.split for post in dataset.posts if post.label is not None}
    reason = "the row has no label; add one, or name the column in data.columns.label"
    unlabeled = [post for post in dataset.posts if post.label is None]
    skipped_posts = [
        post for post in unlabeled if post.split in labeled_splits or not labeled_splits
    ]
    skipped = [
        SkippedRow(post.id, f"{dataset.locations[post.split, post.id]}: {reason}")
        for post in skipped_posts
    ]
    posts = [post for post in dataset.posts if post.label is not None]
    dataset = replace(dataset, posts=posts, skipped=dataset.skipped + skipped)
    check_skipped(dataset, max_skipped_fraction)
    return dataset


def check_skipped(dataset: LoadedDataset, max_skipped_fraction: float) -> None:
    skipped = dataset.skipped
    row_count = len(dataset.skipped) + len(dataset.posts)
    if not dataset.posts or len(skipped) > max_skipped_fraction * row_count:
        reasons = "".join(f"\n  {row.reason}" for row in skipped[:10])
        raise InputError(
            f"{len(skipped)} of {row_count} rows in {dataset.source.root} cannot be used, and "
            f"data.max_skipped allows {max_skipped_fraction:.0%}. Fix the rows or increase the "
            f"limit; `s3msd check --json` lists them all.{reasons}"
        )


def assign_splits(
    posts: list[Post],
    held_out: float,
    seed: int,
    trained_posts: Collection[Post] = (),
    group_by_caption: bool = True,
) -> list[Post]:
    """Sample missing validation and test splits from the training posts, stratified by label.

    Posts without a split are training posts, and each new split takes the fraction `held_out`.
    Duplicates move as a group; without `group_by_caption`, only duplicate images do. A group stays
    in training if it has a post in a held-out split or in `trained_posts`.
    """
    pinned_flags = [post.split not in ("train", None) or post in trained_posts for post in posts]
    posts = [post if post.split else replace(post, split="train") for post in posts]
    missing_splits = [split for split in ("valid", "test") if not filter_split(posts, split)]
    if not missing_splits:
        return posts
    group_ids = (
        deduplication.group_duplicate_posts(posts)
        if group_by_caption
        else deduplication.group_duplicate_images(posts)
    )
    pinned_groups = {
        group_id for group_id, is_pinned in zip(group_ids, pinned_flags, strict=True) if is_pinned
    }
    groups = _group_training_posts(posts, group_ids, seed)

    new_splits: dict[Post, str] = {}
    target_count = 0
    for label in (0, 1):
        class_groups = {
            group_id: group for group_id, group in groups.items() if group[0].label == label
        }
        class_target = max(round(held_out * sum(map(len, class_groups.values()))), 1)
        target_count += class_target
        queue = [group for group_id, group in class_groups.items() if group_id not in pinned_groups]
        for remaining_splits, split in reversed(list(enumerate(missing_splits))):
            # Reserve a group for each remaining split, and one for training if none is pinned.
            reserved_count = remaining_splits + (len(queue) == len(class_groups))
            new_splits |= dict.fromkeys(
                _pop_groups(queue, class_target, len(queue) - reserved_count), split
            )

    split_sizes = Counter(new_splits.values())
    largest_group = max(groups.values(), key=len, default=[])
    if (len(largest_group) > 1 or trained_posts) and min(
        split_sizes[split] for split in missing_splits
    ) < target_count / 2:
        cause = _describe_split_failure(largest_group, trained_posts)
        raise InputError(
            f"No {' or '.join(missing_splits)} split can be sampled from the posts: {cause}."
        )
    return [replace(post, split=new_splits[post]) if post in new_splits else post for post in posts]


def _group_training_posts(
    posts: list[Post], group_ids: list[int], seed: int
) -> dict[int, list[Post]]:
    """Return the training posts by group id, in a seeded order."""
    pairs = zip(posts, group_ids, strict=True)
    groups = defaultdict(list)
    for post, group_id in sorted(pairs, key=lambda pair: derive_seed("split", seed, pair[0].id)):
        if post.split == "train":
            groups[group_id].append(post)
    return groups


def _describe_split_failure(largest_group: list[Post], trained_posts: Collection[Post]) -> str:
    if len(trained_posts) > len(largest_group):
        return f"model.adapter was trained on {len(trained_posts)} of them. Add new posts"
    return (
        f"duplicate images, captions or ids link {len(largest_group)} of them into one group, such "
        f"as {largest_group[0].id} and {largest_group[-1].id}. Add distinct posts, or remove "
        "placeholder captions. With data.drop_overlap: false, captions may repeat across splits"
    )


def _pop_groups(queue: list[list[Post]], target_count: int, max_groups: int) -> list[Post]:
    """Pop up to `max_groups` groups, each only if it moves the total closer to `target_count`."""
    popped: list[Post] = []
    for index in reversed(range(len(queue))):
        if max_groups > 0 and len(popped) + len(queue[index]) / 2 <= target_count:
            popped += queue.pop(index)
            max_groups -= 1
    return popped


def find_leaked_posts(
    posts: list[Post], held_out: list[Post] | None = None, source: str = ""
) -> dict[Post, str]:
    """Map each training post that duplicates a held-out post to a description of the match.

    `held_out` defaults to the other splits of `posts`, and `source` names its dataset.
    """
    others = [post for post in posts if post.split != "train"] if held_out is None else held_out
    duplicates = (
        deduplication.find_duplicates(filter_split(posts, "train"), others) if others else {}
    )
    suffix = source and f", in {source}"
    return {
        post: f"same {key_type} as {other.split or 'held-out'} post {other.id}{suffix}"
        for post, (key_type, other) in duplicates.items()
    }


def is_mmsd2(dataset: LoadedDataset) -> bool:
    """Return whether `dataset` has both the layout and the row count of MMSD2.0."""
    row_count = len(dataset.posts) + len(dataset.skipped)
    official_count = sum(map(sum, OFFICIAL_COUNTS["MMSD2.0"].values()))
    return dataset.source.name == "MMSD2.0" and row_count == official_count


def check_warm_start_leakage(posts: list[Post], initial_model: str | None) -> None:
    """Raise if `initial_model` was trained on held-out posts, which would inflate the metrics."""
    held_out = [post for post in posts if post.split != "train"]
    if leaked := deduplication.find_trained_posts(initial_model, held_out):
        ids = ", ".join(sorted(post.id for post in leaked)[:5])
        raise InputError(
            f"model.adapter: {initial_model} was trained on {len(leaked)} of this run's held-out "
            f"posts, such as {ids}. Retrain it with this run's data in data.avoid. To evaluate on "
            "them anyway, set data.drop_overlap to false."
        )


def select_training_references(dataset: LoadedDataset) -> list[Post]:
    """Return the training posts that have an explanation and are not labeled "no"."""
    posts = [post for post in dataset.posts if post.split in ("train", None) and post.label != 0]
    posts = [replace(post, split="train", label=1) for post in posts if post.explanation.strip()]
    if not posts:
        raise InputError(
            f"data.references: no training post of {dataset.source.root} has an explanation for a "
            '"yes" label. Add an `explanation` column to it.'
        )
    return posts


def select_held_out_references(
    dataset: LoadedDataset, max_count: int | None, seed: int
) -> list[Post]:
    """Return up to `max_count` explained "yes" posts from each of the valid and test splits."""
    posts = [
        replace(post, label=1)
        for post in dataset.posts
        if post.label != 0 and post.explanation.strip()
    ]
    for split in ("valid", "test"):
        posts = subsample_split(posts, split, max_count, seed)
        if not filter_split(posts, split):
            raise InputError(
                f"data.score_references: no {split} post of {dataset.source.root} has an "
                'explanation for a "yes" label. Assign some in a `split` column, or set this key '
                "to false."
            )
    return filter_split(posts, "valid") + filter_split(posts, "test")


def assign_reference_split(posts: list[Post]) -> list[Post]:
    """Move `posts` to the reference split, with a prefix that avoids id collisions."""
    return [replace(post, id=f"reference {post.id}", split="reference") for post in posts]


def subsample_split(posts: list[Post], split: str, max_count: int | None, seed: int) -> list[Post]:
    """Subsample `split` to `max_count` posts, stratified by label."""
    split_posts = filter_split(posts, split)
    if max_count is None or max_count >= len(split_posts):
        return posts
    split_posts.sort(key=lambda post: derive_seed("subset", seed, post.id))
    negatives, positives = (
        [post for post in split_posts if post.label == label] for label in (0, 1)
    )
    positive_count = round(max_count * len(positives) / len(split_posts))
    positive_count = min(max(positive_count, bool(positives)), max_count - bool(negatives))
    selected = {*positives[:positive_count], *negatives[: max_count - positive_count]}
    return [post for post in posts if post.split != split or post in selected]


def sample_per_class(posts: list[Post], max_count: int, seed: int) -> list[Post]:
    """Sample `max_count` posts of each class, or as many as the minority class has."""
    shuffled = sorted(posts, key=lambda post: derive_seed("each class", seed, post.id))
    negatives, positives = ([post for post in shuffled if post.label == label] for label in (0, 1))
    return [post for pair in zip(negatives[:max_count], positives, strict=False) for post in pair]


def truncate_captions(posts: list[Post], max_length: int) -> list[Post]:
    return [
        post if len(post.text) <= max_length else replace(post, text=post.text[:max_length])
        for post in posts
    ]


def check_explanations(posts: list[Post]) -> None:
    for split in ("train", "valid", "test"):
        if not any(post.explanation.strip() for post in filter_split(posts, split)):
            raise InputError(
                f"runs.explained needs reference explanations, and the {split} split has none. "
                "Add an `explanation` column to data.path."
            )


def check_splits(posts: list[Post], detection: bool = True) -> None:
    counts = Counter(post.label for post in filter_split(posts, "train"))
    if detection and len(counts) < 2:
        raise InputError(
            f'The training split has {counts[1]} "yes" and {counts[0]} "no" posts, and detection '
            "cannot be learned from one class. Add posts of both classes to data.path, or check "
            "whether data.drop_overlap removed them."
        )
    for split in ("valid", "test"):
        if not filter_split(posts, split):
            raise InputError(
                f"Too few posts for a {split} split. Provide three or more of each class, with "
                "different images."
            )
    for split in ("valid", "test", "shift") if detection else ():
        labels = {post.label for post in filter_split(posts, split)}
        if len(labels) == 1:
            missing_class = "no" if labels == {1} else "yes"
            raise InputError(
                f'The {split} split has no "{missing_class}" post, and macro-F1 needs both '
                "classes. Add some to it. To have the splits sampled, provide three or more posts "
                "of each class, with different images."
            )


def compute_split_statistics(posts: list[Post]) -> pd.DataFrame:
    """Return the statistics of the paper's Table 1."""
    rows = {}
    for split in SPLITS:
        if split_posts := filter_split(posts, split):
            positive_count = sum(post.label == 1 for post in split_posts)
            mean_length = sum(len(post.text.split()) for post in split_posts) / len(split_posts)
            rows[split] = (
                positive_count,
                len(split_posts) - positive_count,
                len(split_posts),
                round(mean_length, 2),
            )
    columns = ["positive", "negative", "total", "words per caption"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def compare_official_counts(dataset: LoadedDataset) -> list[str]:
    """Return a warning for each split whose class counts differ from `OFFICIAL_COUNTS`."""
    counts = Counter((post.split, post.label) for post in dataset.posts)
    name = dataset.source.name
    return [
        f"{dataset.source.root} has the {name} layout, but its {split} split has "
        f"{counts[split, 1]} positive and {counts[split, 0]} negative posts; {name} has "
        f"{official[0]} and {official[1]}."
        for split, official in OFFICIAL_COUNTS.get(name, {}).items()
        if (counts[split, 1], counts[split, 0]) != official
    ]


def add_shift(posts: list[Post], dataset: LoadedDataset) -> tuple[list[Post], list[SkippedRow]]:
    """Add the posts of `dataset` to the shift split, and skip those with a duplicate id."""
    posts = list(posts)
    used_ids = {post.id for post in filter_split(posts, "shift")}
    skipped = []
    for post in dataset.posts:
        if post.id in used_ids:
            skipped.append(SkippedRow(post.id, f"{dataset.source.root}: duplicate id; change one"))
        else:
            posts.append(replace(post, split="shift"))
        used_ids.add(post.id)
    return posts, skipped
