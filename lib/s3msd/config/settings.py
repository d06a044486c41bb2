"""The method's settings, documented in `docs/parameters.md`."""

from enum import Enum, auto
from itertools import product
from os.path import expanduser
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
LearningRate = Annotated[float, Field(gt=0, lt=1)]
NonEmptyString = Annotated[str, Field(min_length=1)]
PathString = Annotated[NonEmptyString, AfterValidator(expanduser)]
RunName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
MethodName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*$")]


class BaseConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


ExplanationMode = bool | Literal["after"]
"""Whether to explain: before the answer (True), never (False), or after it."""


class AnswerMode(Enum):
    """How a response gives its answer."""

    CUE = auto()
    """The paper's order: a free explanation, then "Yes" or "No" to `prompt.cue`."""
    CHOICES = auto()
    """The last turns have constrained choices, from which the answer is computed."""
    ANSWER_FIRST = auto()
    """One free reply, whose first token is the answer."""
    DIRECT = auto()
    """The answer without an explanation, then a reply to any of `prompt.follow_ups`."""


class Turn(BaseConfig):
    ask: NonEmptyString
    start: str
    max_tokens: NonNegativeInt = 0
    fixed: bool = False
    choices: list[NonEmptyString] = Field(default_factory=list)
    yes_needs: NonEmptyString | None = None

    def format_reply(self, choice: str) -> str:
        """End the reply with a period, so that no choice is a prefix of another."""
        return f"{self.start.strip()} {choice.strip().removesuffix('.')}.".strip()

    @model_validator(mode="after")
    def _validate_choices(self) -> Self:
        if bool(self.choices) == bool(self.max_tokens):
            raise ValueError("set either `choices`, or `max_tokens` of 1 or more")
        distinct_count = len({*map(self.format_reply, self.choices)})
        if self.choices and distinct_count < max(len(self.choices), 2):
            raise ValueError("list two or more `choices`, all different")
        if self.yes_needs not in (None, *self.choices):
            raise ValueError(f"yes_needs must be one of this turn's `choices`, {self.choices}")
        if self.fixed and self.choices:
            raise ValueError("a turn with `choices` cannot be `fixed`")
        return self


class FollowUp(BaseConfig):
    ask: NonEmptyString
    start: str
    max_tokens: PositiveInt
    then: str = ""


class PromptConfig(BaseConfig):
    """By default, the paper's order: a free explanation, and then the cue for the answer."""

    turns: Annotated[list[Turn], Field(min_length=1)] = [
        Turn(
            ask="Describe the picture briefly.",
            start="The picture shows",
            max_tokens=20,
            fixed=True,
        ),
        Turn(
            ask='Caption: "{caption}" How does the writer really feel, and why?',
            start="The writer feels",
            max_tokens=28,
        ),
    ]
    yes_if: Literal["all", "any"] = "all"
    answer_first: bool = False
    one_sentence: bool = True
    cue: NonEmptyString = "Is the caption sarcastic?"
    correction: NonEmptyString = "That is wrong."
    direct: NonEmptyString = 'Caption: "{caption}"'
    hints: Annotated[list[NonEmptyString], Field(min_length=2, max_length=2)] = [
        "The caption is sincere.",
        "The caption is sarcastic.",
    ]
    follow_ups: Annotated[list[FollowUp], Field(min_length=2, max_length=2)] | None = None

    @property
    def answer_mode(self) -> AnswerMode:
        if self.choice_turns:
            return AnswerMode.CHOICES
        if self.answer_first:
            return AnswerMode.ANSWER_FIRST
        return AnswerMode.CUE if self.turns else AnswerMode.DIRECT

    @property
    def generated_turns(self) -> list[Turn]:
        return [turn for turn in self.turns if not turn.choices]

    @property
    def choice_turns(self) -> list[Turn]:
        """If there are any, their replies determine the answer, and the cue is not used."""
        return [turn for turn in self.turns if turn.choices]

    @property
    def has_sampled_explanation(self) -> bool:
        """Whether the explanation is sampled free text, as in the paper, with no choices."""
        return not self.choice_turns and not all(turn.fixed for turn in self.turns)

    def enumerate_choices(self) -> dict[tuple[str, ...], int]:
        """Map each combination of replies to `choice_turns` to its answer."""
        answers = {}
        for choices in product(*(turn.choices for turn in self.choice_turns)):
            selections = list(zip(self.choice_turns, choices, strict=True))
            conditions = [turn.yes_needs == choice for turn, choice in selections if turn.yes_needs]
            is_yes = all(conditions) if self.yes_if == "all" else any(conditions)
            answers[tuple(turn.format_reply(choice) for turn, choice in selections)] = int(is_yes)
        return answers

    def select_explanation_mode(self, explains: ExplanationMode) -> Self:
        """Return the prompt for `explains`. Without turns, it consists of `direct` and the cue."""
        turns = self.turns if explains is True else []
        follow_ups = self.follow_ups if explains == "after" else None
        answer_first = self.answer_first and bool(turns)
        changes = {"turns": turns, "follow_ups": follow_ups, "answer_first": answer_first}
        return self.model_copy(update=changes)

    def add_hint(self, label: int) -> Self:
        """Reveal `label` in the last question, as in STaR's rationalization."""
        *previous, last = self.turns
        last = last.model_copy(update={"ask": f"{self.hints[label]} {last.ask}"})
        return self.model_copy(update={"turns": [*previous, last]})

    @model_validator(mode="after")
    def _validate_turns(self) -> Self:
        if not any("{caption}" in turn.ask for turn in self.turns):
            raise ValueError("at least one `ask` in prompt.turns must contain {caption}")
        if "{caption}" not in self.direct:
            raise ValueError("prompt.direct must contain {caption}")
        if self.turns != sorted(self.turns, key=lambda turn: (bool(turn.choices), not turn.fixed)):
            raise ValueError(
                "put `fixed` turns first in prompt.turns, and those with `choices` last"
            )
        if self.choice_turns and not any(turn.yes_needs for turn in self.choice_turns):
            raise ValueError("the answer is read from the `choices`, so give a turn `yes_needs`")
        turns = [(turn.start, turn.choices, turn.fixed) for turn in self.turns]
        if self.answer_first and turns != [("", [], False)]:
            raise ValueError('answer_first needs one turn, with start: "", and no fixed or choices')
        if self.answer_first and self.one_sentence:
            raise ValueError('answer_first needs one_sentence: false, or a reply may end at "Yes."')
        if self.follow_ups and self.follow_ups[1].start:
            raise ValueError('the "yes" follow-up is a complete reference, so it needs start: ""')
        return self


class ModelConfig(BaseConfig):
    name: PathString = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: NonEmptyString = "main"
    picture_size: Annotated[int, Field(ge=28, le=2048)] = 512
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    adapter: PathString | None = None
    quantisation: Literal["nf4"] | None = None
    fast_path: bool = True


class BootstrapConfig(BaseConfig):
    samples: PositiveInt = 1
    temperature: PositiveFloat = 1
    top_k: PositiveInt = 50
    rationalise: bool = False
    pool: bool = False


class GuardConfig(BaseConfig):
    sample: bool = True
    centre: bool = True
    balance: bool = True
    weight_answer: bool = True
    min_class_share: Annotated[float, Field(ge=0, le=0.5)] = 0.02
    max_alike: Fraction = 0.5
    max_copied: Fraction = 1
    fit_label: bool = True
    filters: list[NonEmptyString] = Field(default_factory=list)


class FocusConfig(BaseConfig):
    detector: Literal["supplied", "local", "cloud-vision"] = "supplied"
    local_model: PathString = "facebook/detr-resnet-50"
    cloud_endpoint: NonEmptyString | None = None
    min_score: Fraction = 0.5
    entities: Literal["stems", "syntax"] = "stems"
    sigma: PositiveFloat = 400
    perturbation: NonEmptyString = "noise"


class TrainConfig(BaseConfig):
    epochs: PositiveInt = 1
    min_steps: NonNegativeInt = 0
    batch_size: PositiveInt = 4
    learning_rate: LearningRate = 8e-4
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    weight_decay: NonNegativeFloat = 0
    max_grad_norm: PositiveFloat = 1
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveInt = 32
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    projector: bool = False
    beta: PositiveFloat = 0.1
    restart: bool = False
    over_tokens: Literal["mean", "sum"] = "sum"
    dpo_over: Literal["batch", "set"] = "batch"

    def count_samples(self, post_count: int) -> int:
        """Return the number of training samples in one iteration, including repeats."""
        return max(self.epochs * post_count, self.min_steps * self.batch_size)


class ComputeConfig(BaseConfig):
    launcher: NonEmptyString | None = None
    generation_batch: PositiveInt = 40
    micro_batch: PositiveInt = 2
    activation_checkpointing: bool = False
    feature_cache_gb: NonNegativeFloat = 5
    checkpoint_steps: PositiveInt = 25
    trackers: list[Literal["dvclive", "tensorboard", "wandb"]] = Field(default_factory=list)


class SharedConfig(BaseConfig):
    """The settings that all methods share. The defaults suit a sampled loop on real posts."""

    model: ModelConfig = ModelConfig()
    prompt: PromptConfig = PromptConfig()
    bootstrap: BootstrapConfig = BootstrapConfig()
    guards: GuardConfig = GuardConfig()
    focus: FocusConfig = FocusConfig()
    train: TrainConfig = TrainConfig()
    compute: ComputeConfig = ComputeConfig()

    @model_validator(mode="after")
    def _validate_guards(self) -> Self:
        if self.bootstrap.samples > 1 and not self.guards.sample:
            raise ValueError("bootstrap.samples: greedy samples are identical; set guards.sample")
        if self.prompt.answer_first and self.guards.centre:
            raise ValueError(
                "guards.centre cannot change an answer_first reply. Disable one of them"
            )
        return self


class Settings(SharedConfig):
    """One method's settings. Pass a group as overrides: `Settings(train={"epochs": 2})`."""

    losses: dict[str, NonNegativeFloat] = {"self_training": 1, "calibration": 1, "focusing": 1}
    explains: ExplanationMode = True
    code: PathString | None = None
    """A Python file with custom losses, views, filters or perturbations."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The settings of those losses."""

    @model_validator(mode="after")
    def _validate_compute(self) -> Self:
        if self.compute.trackers:
            raise ValueError("compute.trackers works in the pipeline only. Pass `train` callbacks")
        if self.compute.launcher:
            raise ValueError("compute.launcher works in the pipeline only. Omit it")
        return self
