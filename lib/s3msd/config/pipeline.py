"""The schema of `params.yaml`: the method's settings, the data and the runs."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from s3msd.config.runs import TRAINED_RUN_TYPES, Run, RunsConfig, validate_runs
from s3msd.config.settings import (
    BaseConfig,
    ExplanationMode,
    FocusConfig,
    Fraction,
    LearningRate,
    MethodName,
    NonEmptyString,
    NonNegativeFloat,
    NonNegativeInt,
    PathString,
    PositiveInt,
    PromptConfig,
    RunName,
    Settings,
    SharedConfig,
    Turn,
)
from s3msd.utils.errors import InputError

HEAD_DIM = 64


class ClassifierConfig(BaseConfig):
    layers: PositiveInt
    width: Annotated[int, Field(ge=HEAD_DIM, multiple_of=HEAD_DIM)]
    epochs: PositiveInt
    batch_size: PositiveInt


class MethodConfig(BaseConfig):
    losses: dict[str, NonNegativeFloat]
    explains: ExplanationMode = True
    learning_rate: LearningRate | None = None
    code: PathString | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    bootstrap: dict[str, Any] = Field(default_factory=dict)
    train: dict[str, Any] = Field(default_factory=dict)
    focus: dict[str, Any] = Field(default_factory=dict)
    guards: dict[str, Any] = Field(default_factory=dict)
    encoder: PathString | None = None
    classifier: ClassifierConfig | None = None
    retrieves: bool = False
    description: Turn | None = None

    @property
    def has_standard_inputs(self) -> bool:
        """Whether the input is one image and its caption, for the vision-language model."""
        return not (self.classifier or self.retrieves or self.description)

    @model_validator(mode="after")
    def _validate_overrides(self) -> Self:
        if not any(self.losses.values()):
            raise ValueError("give at least one of `losses` a weight above 0")
        if shared_keys := self.guards.keys() & {"sample", "centre", "fit_label"}:
            raise ValueError(
                f"guards.{min(shared_keys)} applies to the first bootstrap, which all methods "
                "share; compare it between two profiles"
            )
        return self

    @model_validator(mode="after")
    def _validate_baseline(self) -> Self:
        if sum(map(bool, (self.classifier, self.retrieves, self.description))) > 1:
            raise ValueError("set only one of `classifier`, `retrieves` and `description`")
        if bool(self.encoder) != bool(self.classifier or self.retrieves):
            raise ValueError("set `encoder` if and only if `classifier` or `retrieves` is set")
        if not self.has_standard_inputs and (self.explains or self.losses.keys() != {"labels"}):
            raise ValueError("this baseline needs `explains: false`, and `labels` as its only loss")
        if self.description and (self.description.choices or "{caption}" in self.description.ask):
            raise ValueError("`description` covers only the image, so omit {caption} and choices")
        return self


ColumnRole = Literal["id", "picture", "text", "label", "split", "boxes", "explanation", "choices"]
EvaluationSplit = Literal["valid", "test", "shift"]


class DataConfig(BaseConfig):
    path: NonEmptyString
    shift: NonEmptyString | None
    pictures: PathString | None = None
    columns: dict[ColumnRole, NonEmptyString]
    encoding: NonEmptyString | None
    labels: dict[Literal["yes", "no"], list[str | int | float | bool]] = Field(default_factory=dict)
    train_posts: Annotated[int, Field(ge=2)] | None
    pilot: Annotated[int, Field(ge=4)] | None
    seed: NonNegativeInt
    held_out: Annotated[float, Field(gt=0, lt=0.5)]
    drop_overlap: bool | Literal["except-mmsd2"]
    avoid: list[NonEmptyString]
    max_skipped: Fraction
    caption_characters: PositiveInt
    references: NonEmptyString | None = None
    reference_posts: PositiveInt | None = None
    score_references: bool = False


class EvaluationConfig(BaseConfig):
    splits: list[EvaluationSplit]
    margin_posts: NonNegativeInt
    swap_posts: NonNegativeInt = 100

    @model_validator(mode="after")
    def _validate_splits(self) -> Self:
        if "valid" not in self.splits or len(set(self.splits)) < len(self.splits):
            raise ValueError("evaluate.splits must include `valid` and have no duplicates")
        return self


class ExperimentConfig(BaseConfig):
    candidates: Annotated[list[PositiveInt], Field(min_length=1)]
    subset: PositiveInt
    probe_posts: Annotated[int, Field(ge=2)]
    study_posts: PositiveInt
    bertscore_model: PathString
    bertscore_layer: PositiveInt


class ReportConfig(BaseConfig):
    method: MethodName
    files: dict[MethodName, PathString]


class ExportConfig(BaseConfig):
    method: MethodName
    seed: NonNegativeInt | None


class IterationConfig(BaseConfig):
    k: int
    prev: int


class PipelineConfig(SharedConfig):
    name: RunName
    task: NonEmptyString
    data: DataConfig
    evaluate: EvaluationConfig
    experiments: ExperimentConfig
    report: ReportConfig
    export: ExportConfig
    methods: dict[MethodName, MethodConfig]
    seeds: list[NonNegativeInt]
    runs: RunsConfig
    later_iterations: list[IterationConfig]

    @property
    def iterations(self) -> range:
        return range(1, len(self.later_iterations) + 2)

    @property
    def exported_run(self) -> Run:
        """The run that `export` selects. Without a seed, it is the method's first run."""
        matched = [run for run in self.runs.matched if self.methods[run.method].has_standard_inputs]
        for run in [*self.runs.iterated, *self.runs.explained, *matched]:
            if run.method == self.export.method and self.export.seed in (None, run.seed):
                return run
        raise ValueError(
            "export: name a method and seed in `runs` that predicts from one image and its caption "
            "alone"
        )

    def filter_runs(self, seed: int | None, method: str | None) -> Self:
        """Return a copy with only the runs that match `seed` and `method`."""
        if seed is None and method is None:
            return self
        rows = {
            run_type: [
                run
                for run in getattr(self.runs, run_type)
                if seed in (None, run.seed) and method in (None, run.method)
            ]
            for run_type in (*TRAINED_RUN_TYPES, "probed")
        }
        if not any(rows.values()):
            run_names = ", ".join(f"{run.method} seed {run.seed}" for run in self.runs.trained)
            raise InputError(
                f"No row of `runs` has that seed and method. The runs are: {run_names}."
            )
        return self.model_copy(update={"runs": RunsConfig(**rows, hosted=[], compared=[])})

    def get_run(self, method: str, seed: int) -> Run:
        for run in self.runs.trained:
            if (run.method, run.seed) == (method, seed):
                return run
        raise InputError(f"No row of `runs` has method {method} and seed {seed}.")

    def get_last_iteration(self, run: Run) -> int:
        return self.iterations[-1] if run in self.runs.iterated else 1

    def get_iterations(self, run: Run) -> range:
        return range(1, self.get_last_iteration(run) + 1)

    def get_evaluation_splits(
        self, method: str, seed: int, iteration: int
    ) -> list[EvaluationSplit]:
        """Return only `valid` for an intermediate iteration, else `evaluate.splits`."""
        if iteration and iteration < self.get_last_iteration(self.get_run(method, seed)):
            return ["valid"]
        return self.evaluate.splits

    def dump_shared_config(self) -> dict[str, Any]:
        """Return the base of every `Settings`, without the keys that only notebooks use."""
        excluded = {"compute": {"launcher", "trackers"}}
        return self.model_dump(include=set(SharedConfig.model_fields), exclude=excluded)

    def get_method_settings(self, method: str) -> Settings:
        """Return the shared settings with the overrides of `method`."""
        if method not in self.methods:
            raise InputError(
                f"There is no method {method!r}. Use one of: {', '.join(self.methods)}."
            )
        method_config = self.methods[method]
        values = self.dump_shared_config()
        if method_config.learning_rate:
            values["train"]["learning_rate"] = method_config.learning_rate
        for group in ("bootstrap", "guards", "focus", "train"):
            values[group] |= getattr(method_config, group)
        values |= method_config.model_dump(include={"losses", "explains", "code", "options"})
        return Settings(**values)

    @property
    def focus_configs(self) -> list[FocusConfig]:
        """The distinct `focus` settings of all stages."""
        runs = self.runs.iterated + self.runs.matched
        configs = (self.get_method_settings(run.method).focus for run in runs)
        return list(dict.fromkeys([self.focus, *configs]))

    def get_prompt(self, method: str | None) -> PromptConfig:
        config = self.methods.get(method or "")
        return self.prompt.select_explanation_mode(config.explains) if config else self.prompt

    @property
    def joint_runs(self) -> list[Run]:
        """The runs that train on both the labels and `data.references`."""
        return [run for run in self.runs.explained if self.methods[run.method].explains == "after"]

    @property
    def fine_tuned_runs(self) -> list[Run]:
        """The runs that train on the dataset's reference explanations."""
        return [run for run in self.runs.explained if run not in self.joint_runs]

    @property
    def scored_runs(self) -> list[Run]:
        """The runs whose explanations are scored against references."""
        return self.runs.explained if self.data.score_references else self.fine_tuned_runs

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds: a seed is listed twice")
        for name in self.methods:
            try:
                self.get_method_settings(name)
            except ValidationError as error:
                details = error.errors()[0]
                key = ".".join(map(str, details["loc"]))
                cause = "unknown key" if details["type"] == "extra_forbidden" else details["msg"]
                raise ValueError(f"methods.{name}.{key}: {cause}") from None
        explains = {name: method.explains for name, method in self.methods.items()}
        validate_runs(self.runs, explains, self.seeds, self.report.files)
        _ = self.exported_run  # Raises if `export` matches no run.
        turns = [(turn.start, turn.choices) for turn in self.prompt.turns]
        if self.fine_tuned_runs and turns != [("", [])]:
            raise ValueError('prompt.turns: runs.explained needs one turn, with start: ""')
        if self.fine_tuned_runs and self.prompt.answer_first:
            raise ValueError(
                "prompt.answer_first: references contain no answer, so set it to false"
            )
        if self.joint_runs and not (self.data.references and self.prompt.follow_ups):
            raise ValueError(
                "a method that explains after needs data.references and prompt.follow_ups; "
                "see profiles/tweets-explained.yaml"
            )
        if self.runs.hosted and "test" not in self.evaluate.splits:
            raise ValueError("runs.hosted: it is scored on `test`, so add that to evaluate.splits")
        initial_adapter = self.model.adapter
        if (
            initial_adapter
            and Path(initial_adapter).resolve() == Path("models", self.name).resolve()
        ):
            raise ValueError("model.adapter: this run would overwrite it; change `name`")
        for k, iteration in enumerate(self.later_iterations, start=2):
            if (iteration.k, iteration.prev) != (k, k - 1):
                raise ValueError(f"later_iterations.{k - 2}: must be {{k: {k}, prev: {k - 1}}}")
        return self
