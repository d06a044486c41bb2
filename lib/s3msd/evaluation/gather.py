"""Load the predictions of the runs in `params.runs`. Removed runs stay on disk, and are ignored."""

import pandas as pd

from s3msd.config.paths import RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.evaluation.prediction_files import read_predictions
from s3msd.utils.io import read_jsonl

RunKey = tuple[str, int]
"""A method and a seed."""


def load_local_predictions(params: PipelineConfig, paths: RunPaths) -> dict[RunKey, pd.DataFrame]:
    """Load each run. The untrained model is both iteration 0 and the method `zero-shot`."""
    runs = {("zero-shot", 0): read_predictions(paths.get_predictions_file("", 0, 0))}
    for run in params.runs.trained:
        if run in params.runs.verified:
            candidates = read_analysis_table(paths, "candidates", run.method, run.seed)
            for k in params.experiments.candidates:
                runs[f"{run.method}-k{k}", run.seed] = select_best_of_k(candidates, k)
        else:
            iterations = [0, *params.iterations] if run in params.runs.iterated else [1]
            files = [paths.get_predictions_file(run.method, run.seed, k) for k in iterations]
            runs[run.method, run.seed] = pd.concat(map(read_predictions, files))
    return runs


def load_hosted_predictions(params: PipelineConfig, paths: RunPaths) -> dict[RunKey, pd.DataFrame]:
    return {
        (host.name, 0): read_analysis_table(paths, "hosted", host.name, 0).astype(
            {"prediction": "Int64"}
        )
        for host in params.runs.hosted
    }


def read_analysis_table(paths: RunPaths, format_name: str, method: str, seed: int) -> pd.DataFrame:
    return pd.DataFrame(read_jsonl(paths.get_analysis_file(format_name, method, seed), format_name))


def select_best_of_k(candidates: pd.DataFrame, k: int) -> pd.DataFrame:
    """Select, for each post, the highest-scoring of its first `k` candidates."""
    first_k = candidates[candidates["sample"] < k]
    return first_k.loc[first_k.groupby(["split", "id"], sort=False)["score"].idxmax()]
