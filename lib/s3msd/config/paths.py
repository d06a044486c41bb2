"""The input and output paths of a profile's stages. They must match `dvc.yaml`."""

from dataclasses import dataclass
from os import PathLike
from os.path import expanduser
from pathlib import Path

INTERACTIVE_OUTPUT_VARIABLE = "S3MSD_SCRATCH"
"""The output directory of a notebook that runs outside DVC."""
FAILURE_LOG_VARIABLE = "S3MSD_FAILURES"
"""The file to which a failed stage writes its error."""


@dataclass(frozen=True)
class RunPaths:
    """Read from `paths`, and write to `paths.out`. In the pipeline, the two are the same.

    An interactive notebook writes under `interactive_directory`, and reads the newer copy.
    """

    name: str
    interactive_directory: Path | None = None
    base: Path = Path()

    @classmethod
    def from_run_directory(cls, run: str | PathLike[str]) -> "RunPaths":
        directory = Path(expanduser(run)).resolve()
        return cls(directory.name, base=directory.parent.parent)

    @property
    def out(self) -> "RunPaths":
        return RunPaths(self.name, base=self.interactive_directory or self.base)

    @property
    def root(self) -> Path:
        return self.base / "runs" / self.name

    @property
    def sources(self) -> Path:
        return self.root / "sources"

    @property
    def data(self) -> Path:
        return self._resolve_path("data")

    @property
    def report(self) -> Path:
        return self._resolve_path("report/tables").parent

    @property
    def report_inputs(self) -> Path:
        """The report directory, for reading the inputs of its tables."""
        return self._resolve_path("report/run.json").parent

    @property
    def model(self) -> Path:
        return self._select_newest(self.base / "models" / self.name)

    @property
    def posts_page(self) -> Path:
        """Outside the published report, since it shows third-party posts."""
        return self._resolve_path("posts.html")

    def get_tracker_directory(self, method: str, seed: int, iteration: int) -> Path:
        """Return a directory outside the stage's outputs, which DVC deletes before it runs."""
        return self.base / "live" / self.name / f"{method}-seed{seed}-iter{iteration}"

    def get_analysis_file(self, format_name: str, method: str, seed: int) -> Path:
        """Return an experiment's table, under `predictions/` so that the report depends on it."""
        return self._resolve_path(f"predictions/{method}-seed{seed}-{format_name}.jsonl")

    def get_responses_file(self, method: str, seed: int, iteration: int) -> Path:
        """Return the responses up to `iteration`. All methods share the untrained model's."""
        if iteration == 1:
            return self._resolve_path(f"untrained/responses-seed{seed}.jsonl")
        return self._resolve_path(f"{method}/seed{seed}/iter{iteration}/responses.jsonl")

    def get_sets_directory(self, method: str, seed: int, iteration: int) -> Path:
        return self._resolve_path(f"{method}/seed{seed}/iter{iteration}/sets")

    def get_adapter_directory(self, method: str, seed: int, iteration: int) -> Path:
        return self._resolve_path(f"{method}/seed{seed}/iter{iteration}/adapter")

    def get_metadata_file(self, method: str, seed: int, iteration: int) -> Path:
        return self.get_adapter_directory(method, seed, iteration) / "s3msd.json"

    def get_losses_file(self, method: str, seed: int, iteration: int) -> Path:
        return self._resolve_path(f"{method}/seed{seed}/iter{iteration}/losses.csv")

    def get_metrics_file(self, method: str, seed: int, iteration: int) -> Path:
        # Iteration 0 is the untrained model, which all runs share.
        name = f"{method}/seed{seed}/iter{iteration}" if iteration else "untrained"
        return self._resolve_path(f"metrics/{name}.json")

    def get_predictions_file(self, method: str, seed: int, iteration: int) -> Path:
        stem = f"{method}-seed{seed}-iter{iteration}" if iteration else "untrained"
        return self._resolve_path(f"predictions/{stem}.jsonl")

    def _resolve_path(self, name: str) -> Path:
        return self._select_newest(self.root / name)

    def _select_newest(self, path: Path) -> Path:
        copies = [path, self.interactive_directory / path] if self.interactive_directory else [path]
        existing = filter(Path.exists, copies)
        return max(existing, key=lambda copy: copy.stat().st_mtime_ns, default=path)
