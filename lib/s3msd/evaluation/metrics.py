"""Classification metrics in percent, and significance tests between methods."""

import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

METRICS = ["accuracy", "precision", "recall", "f1"]
POSITIVE_CLASS_METRICS = ["positive_precision", "positive_recall", "positive_f1"]
HEADINGS = {
    "accuracy": "accuracy",
    "precision": "macro P",
    "recall": "macro R",
    "f1": "macro F1",
    "positive_precision": "positive P",
    "positive_recall": "positive R",
    "positive_f1": "positive F1",
}
RESAMPLE_COUNT = 2000
UNANSWERED = -1
"""A prediction that is incorrect for either label, such as a refusal."""
FloatArray = NDArray[np.float64]


def compute_metrics(labels: Iterable[int], predictions: Iterable[int]) -> dict[str, float]:
    """Return accuracy, and precision, recall and F1 both macro-averaged and for "yes"."""
    labels = list(labels)
    predictions = [UNANSWERED if pd.isna(answer) else int(answer) for answer in predictions]
    by_class = precision_recall_fscore_support(
        labels, predictions, labels=[0, 1], average=None, zero_division=0
    )
    macro = [pair.mean() for pair in by_class[:3]]
    positive = [pair[1] for pair in by_class[:3]]
    values = (accuracy_score(labels, predictions), *macro, *positive)
    names = METRICS + POSITIVE_CLASS_METRICS
    return {name: 100 * float(value) for name, value in zip(names, values, strict=True)}


def compute_grouped_metrics(predictions: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    rows = [
        dict(zip(by, key, strict=True)) | compute_metrics(group["label"], group["prediction"])
        for key, group in predictions.groupby(by, sort=False)
    ]
    return pd.DataFrame(rows, columns=[*by, *METRICS, *POSITIVE_CLASS_METRICS])


def compare_macro_f1(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, float]:
    """Compare two methods' predictions (`seed`, `id`, `label`, `prediction`) on the same posts.

    The interval is a paired bootstrap over posts, with seeds fixed. `p` is from a two-sided
    Welch's t-test over seeds, and needs two seeds per method.
    """
    labels = first.drop_duplicates("id").set_index("id")["label"].sort_index()
    targets = labels.to_numpy(dtype=int)
    predictions = [
        table.pivot(index="seed", columns="id", values="prediction")[labels.index]
        .fillna(UNANSWERED)
        .to_numpy(dtype=int)
        for table in (first, second)
    ]

    def compute_scores(weights: FloatArray) -> list[FloatArray]:
        return [_compute_weighted_macro_f1(targets, table, weights) for table in predictions]

    def compute_difference(weights: FloatArray) -> FloatArray:
        first_f1, second_f1 = compute_scores(weights)
        return np.asarray(first_f1.mean(axis=-1) - second_f1.mean(axis=-1))

    p_value = _compute_welch_p_value(compute_scores(np.ones(len(targets))))
    return compute_bootstrap_interval(compute_difference, first) | {"p": p_value}


def compare_means(first: pd.DataFrame, second: pd.DataFrame, column: str) -> dict[str, float]:
    """Compare the means of `column`, with one value per `seed` and `id`, as `compare_macro_f1`."""
    first_values, second_values = (
        table.pivot(index="seed", columns="id", values=column) for table in (first, second)
    )
    differences = (first_values.mean() - second_values[first_values.columns].mean()).to_numpy()
    by_seed = [table.mean(axis=1).to_numpy() for table in (first_values, second_values)]
    interval = compute_bootstrap_interval(
        lambda weights: weights @ differences / weights.sum(axis=-1), first
    )
    return interval | {"p": _compute_welch_p_value(by_seed)}


def compute_bootstrap_interval(
    statistic: Callable[[FloatArray], FloatArray], table: pd.DataFrame
) -> dict[str, float]:
    """Return `statistic` on the posts of `table`, and its 95% percentile interval.

    `statistic` receives one row of weights per resample: each post's sample count, in id order.
    Posts with the same `picture` have correlated errors, so they are resampled as a cluster.
    """
    posts = table.drop_duplicates("id").sort_values("id")
    has_images = "picture" in posts and posts["picture"].notna().all()
    clusters = pd.factorize(posts["picture" if has_images else "id"])[0]
    cluster_count = clusters.max() + 1

    def evaluate_resample(indices: NDArray[np.int_], axis: int) -> FloatArray:
        weights = np.apply_along_axis(
            np.bincount, axis, np.atleast_2d(indices), minlength=cluster_count
        )
        return statistic(weights[:, clusters].astype(float))

    low = high = math.nan
    if cluster_count > 1:
        low, high = stats.bootstrap(
            (np.arange(cluster_count),),
            evaluate_resample,
            n_resamples=RESAMPLE_COUNT,
            batch=200,
            method="percentile",
            rng=0,
        ).confidence_interval
    [observed] = statistic(np.ones((1, len(posts))))
    return {"difference": float(observed), "low": float(low), "high": float(high)}


def apply_holm_correction(p_values: pd.Series) -> pd.Series:
    ascending = p_values.dropna().sort_values()
    adjusted = ascending * np.arange(len(ascending), 0, -1)
    return adjusted.cummax().clip(upper=1).reindex(p_values.index)


def _compute_welch_p_value(scores: list[FloatArray]) -> float:
    if min(map(len, scores)) < 2 or not any(np.ptp(values) for values in scores):
        return math.nan
    with warnings.catch_warnings(action="ignore"):  # SciPy warns if a sample has zero variance.
        return float(stats.ttest_ind(*scores, equal_var=False).pvalue)


def _compute_weighted_macro_f1(
    targets: NDArray[np.int_], predictions: NDArray[np.int_], weights: FloatArray
) -> FloatArray:
    """Score each row of `predictions` under each row of `weights`. scikit-learn takes minutes."""
    by_class = []
    for label in (0, 1):
        predicted = (predictions == label).T
        actual = (targets == label)[:, None]
        true_positives = weights @ (predicted & actual)
        by_class.append(2 * true_positives / np.maximum(weights @ predicted + weights @ actual, 1))
    return np.asarray(100 * np.mean(by_class, axis=0))
