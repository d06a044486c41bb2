"""Validate a run's configuration and inputs before any expensive stage starts."""

import json
import os
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from s3msd.config.pipeline import PipelineConfig
from s3msd.config.runs import HostedModelConfig, Run
from s3msd.config.settings import FocusConfig, Settings
from s3msd.data.sources import resolve_dataset
from s3msd.guards import get_filters
from s3msd.model.backbones import detect_backbone, get_projector_path, validate_model_files
from s3msd.model.inference_config import validate_base_revision
from s3msd.perturb.detection import detect_objects, find_uncached_images
from s3msd.perturb.hide import get_perturbation
from s3msd.pipeline.trackers import check_trackers
from s3msd.records import Post, Response, filter_split, sample_validation_posts
from s3msd.training_sets import Example, PerturbedImage
from s3msd.utils import hub
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_adapter_metadata
from s3msd.utils.redaction import redact_private_values

FETCH_ONLY_VARIABLE = "S3MSD_ONLY_FETCHING"
"""Set by `make fetch`, whose machine need not be able to train."""
RUN_FILTER_VARIABLE = "S3MSD_ONLY_RUNS"
"""Set by `make repro` to its SEED and METHOD, as JSON."""
SCENES_QUESTION = "Is that a pleasant or an unpleasant thing?"
SCENES_RULE = "A positive caption on a picture of something unpleasant is sarcastic."


def select_required_runs(params: PipelineConfig) -> PipelineConfig:
    """Return `params` with only the selected runs and the runs that they depend on."""
    filtered = params.filter_runs(*json.loads(os.environ.get(RUN_FILTER_VARIABLE, "[null, null]")))
    runs = filtered.runs
    required_keys = {(run.of, run.seed) for run in runs.matched + runs.verified}
    required_keys |= {(run.method, run.seed) for run in runs.trained}
    required_runs = {
        run_type: [
            run for run in getattr(params.runs, run_type) if (run.method, run.seed) in required_keys
        ]
        for run_type in ("iterated", "explained")
    }
    return filtered.model_copy(update={"runs": runs.model_copy(update=required_runs)})


def validate_method_plugins(params: PipelineConfig) -> None:
    """Validate the names that plugins can extend, and check that each loss has examples."""
    from s3msd.losses import get_active_views, validate_loss_coverage  # It imports torch.

    check_trackers(params.compute.trackers)
    get_perturbation(params.focus.perturbation)
    runs = {run.method: run for run in params.runs.trained}
    for name in params.methods:
        settings = params.get_method_settings(name)
        try:
            get_perturbation(settings.focus.perturbation, settings.code)
            get_filters(settings)
            get_active_views(settings)
            if name in runs:
                validate_loss_coverage(settings, _build_synthetic_examples(params, runs[name]))
        except InputError as error:
            raise InputError(f"methods.{name}.{error}") from None


def _build_synthetic_examples(params: PipelineConfig, run: Run) -> list[Example]:
    """Return synthetic examples with every field that the examples of `run` could have."""
    bootstrap = params.get_method_settings(run.method).bootstrap
    has_retry = bootstrap.rationalise or (params.guards.fit_label and params.prompt.choice_turns)
    has_multiple_responses = params.later_iterations or bootstrap.samples > 1 or has_retry
    is_ambiguous = run in params.runs.iterated and has_multiple_responses
    is_matched = run in params.runs.matched
    is_verifier = run in params.runs.verified
    has_explanation = run in params.runs.explained or (
        params.prompt.generated_turns and not is_matched
    )

    examples = []
    for answer, is_selected in product((0, 1), (not is_verifier, False)):
        correct = Response("", 1, 0, ("Why.",) if has_explanation else (), 0, answer)
        incorrect = correct.force_answer(1 - answer) if is_ambiguous or is_verifier else None
        perturbed = PerturbedImage("", "", None, True) if is_ambiguous or is_matched else None
        examples.append(Example(correct, is_selected, incorrect, perturbed))
    return examples


def get_api_key(host: HostedModelConfig) -> str | None:
    if not host.key_variable:
        return None
    if not os.environ.get(host.key_variable):
        raise InputError(f"runs.hosted: set {host.key_variable} to your key for {host.name}.")
    return os.environ[host.key_variable].strip()


def fetch_models(params: PipelineConfig) -> dict[str, str]:
    """Download the missing models, and return each model's revision."""
    directories = {params.model.name: hub.download_model(params.model.name, params.model.revision)}
    backbone = detect_backbone(directories[params.model.name], params.model.picture_size)
    if any(params.get_method_settings(run.method).train.projector for run in params.runs.trained):
        get_projector_path(backbone)
    validate_model_files(directories[params.model.name])
    for focus in params.focus_configs:
        if focus.detector == "local":
            directories[focus.local_model] = hub.download_model(focus.local_model)
    for run in params.runs.matched:
        if encoder := params.methods[run.method].encoder:
            directories[encoder] = hub.download_encoder(encoder)
    if params.scored_runs:
        scorer = params.experiments.bertscore_model
        directories[scorer] = hub.download_model(scorer)
    if any(focus.entities == "syntax" for focus in params.focus_configs) or params.scored_runs:
        from s3msd.perturb.entities import require_nltk_data

        require_nltk_data()
    return {name: hub.get_model_revision(directory) for name, directory in directories.items()}


def find_missing_inputs(params: PipelineConfig) -> list[str]:
    """Return the error messages that the first stages would give offline."""
    data = params.data
    checks: list[Callable[[], object]] = []
    for source in filter(None, [data.path, data.shift, data.references, *data.avoid]):
        checks.append(partial(resolve_dataset, source))
    for function in (validate_method_plugins, check_prompt, fetch_models, check_initial_adapter):
        checks.append(partial(function, params))
    for host in params.runs.hosted:
        checks.append(partial(get_api_key, host))
    errors = []
    for check in checks:
        try:
            check()
        except InputError as error:
            errors.append(str(error))
    return errors


def check_prompt(params: PipelineConfig) -> None:
    """Reject the default prompt for any dataset but the built-in one, which it is specific to."""
    if "scenes" in Path(params.data.path).parts or SCENES_RULE not in params.prompt.direct:
        return
    has_scenes_question = any(turn.ask == SCENES_QUESTION for turn in params.prompt.turns)
    if has_scenes_question or params.runs.hosted or params.runs.matched or params.joint_runs:
        raise InputError(
            "The prompt is specific to the built-in drawings, but data.path is another dataset. "
            "For photographs, write a profile with `extends: photos` (docs/data.md). If "
            "prompt.turns suit your posts, set prompt.direct to 'Caption: \"{caption}\"'."
        )


def check_initial_adapter(params: PipelineConfig) -> None:
    """Check that `model.adapter` was exported from the same base model and revision."""
    if initial_adapter := params.model.adapter:
        name = params.model.name
        base_model = read_adapter_metadata(Path(initial_adapter)).get("model", {}).get("name")
        if base_model not in (None, name, str(Path(name).resolve()), redact_private_values(name)):
            raise InputError(
                f"model.adapter: it was trained on {base_model}; set model.name to that."
            )
        directory = hub.download_config(name, params.model.revision)
        validate_base_revision(Path(initial_adapter), name, hub.get_model_revision(directory))


def select_box_methods(params: PipelineConfig) -> list[Settings]:
    """Return the settings of each method whose perturbation needs a bounding box."""
    from s3msd.losses import has_perturbed_view  # It imports torch.

    methods = [
        params.get_method_settings(run.method) for run in params.runs.iterated + params.runs.matched
    ]
    return [
        settings
        for settings in methods
        if has_perturbed_view(settings)
        and get_perturbation(settings.focus.perturbation, settings.code).needs_box
    ]


def select_detection_posts(
    posts: list[Post], params: PipelineConfig
) -> dict[FocusConfig, list[Post]]:
    """Return the posts that each detector may receive, starting with those that it always does."""
    post_count = params.experiments.probe_posts if params.runs.probed else 0
    if get_perturbation(params.focus.perturbation).needs_box:
        post_count = max(post_count, params.evaluate.margin_posts)
    posts_by_focus = {params.focus: sample_validation_posts(posts, post_count)}
    for focus in dict.fromkeys(settings.focus for settings in select_box_methods(params)):
        posts_by_focus[focus] = posts_by_focus.get(focus, []) + filter_split(posts, "train")
    return posts_by_focus


def check_detector(posts: list[Post], params: PipelineConfig) -> None:
    from s3msd.perturb.focusing_set import validate_boxes  # It imports torch.

    if train_posts := filter_split(posts, "train"):
        for settings in select_box_methods(params):
            validate_boxes(train_posts, settings)
    for focus, selected_posts in select_detection_posts(posts, params).items():
        if focus.detector == "cloud-vision":
            # Only a real request reveals a disabled API or missing billing. Its result is cached.
            detect_objects(find_uncached_images(selected_posts, focus)[:1], focus)
