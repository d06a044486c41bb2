"""The steps of the GPU check: a short run of each stage's own code, in every process."""

import os
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import TrainerCallback

from s3msd.config.pipeline import PipelineConfig
from s3msd.config.settings import BootstrapConfig, Settings
from s3msd.generation.batching import generate_responses
from s3msd.model.lora import create_adapter, load_model, save_adapter
from s3msd.model.parity_check import select_execution_path
from s3msd.model.vlm import VLM
from s3msd.perturb import add_noise
from s3msd.records import Post, Response
from s3msd.training.loop import fit_adapter
from s3msd.training.objective import Objective
from s3msd.training_sets import Example, PerturbedImage
from s3msd.utils import distributed, hardware
from s3msd.utils.errors import InputError, TrainingInterrupted
from s3msd.utils.hashing import hash_file
from s3msd.utils.images import load_image, save_image

TRAINING_STEPS = 3
"""The first one is a warm-up, and is not timed."""
PAPER_LOSSES = {"self_training": 1.0, "calibration": 1.0, "focusing": 1.0}
Measurements = dict[str, Any]


@dataclass
class StepTimerCallback(TrainerCallback):
    """Times the optimizer steps, and sends SIGTERM at `stop_step`, as a cluster's timeout does."""

    stop_step: int | None = None
    seconds: list[float] = field(default_factory=list)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds.append(-_get_synchronized_time())

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.seconds[-1] += _get_synchronized_time()
        if state.global_step == self.stop_step:
            os.kill(os.getpid(), signal.SIGTERM)

    def compute_throughput(self, batch_size: int) -> Measurements:
        return {"posts_per_second": batch_size * len(self.seconds[1:]) / sum(self.seconds[1:])}


@dataclass
class GpuWorkload:
    params: PipelineConfig
    posts: list[Post]
    """One generation batch for each process."""
    directory: Path

    def run_bootstrap(self) -> Measurements:
        vlm = VLM(self.params.model, 0)
        return {"path": select_execution_path(vlm)} | self._time_generation(
            vlm, self.params.bootstrap
        )

    def run_self_training(self) -> Measurements:
        """Train on posts that are in the self-training set only."""
        examples = [replace(example, wrong=None, noised=None) for example in self._build_examples()]
        timer = StepTimerCallback()
        self._run_training(examples, "plain", TRAINING_STEPS, timer)
        if distributed.get_rank() == 0:
            shutil.rmtree(self.directory / "plain")  # Its checkpoint takes gigabytes.
        return timer.compute_throughput(self.params.train.batch_size)

    def train_until_sigterm(self) -> Measurements:
        """Train on posts that are in all three sets, until SIGTERM triggers a checkpoint."""
        timer = StepTimerCallback(stop_step=TRAINING_STEPS)
        try:
            self._run_training(self._build_examples(), "ambiguous", TRAINING_STEPS + 1, timer)
        except TrainingInterrupted:
            return timer.compute_throughput(self.params.train.batch_size)
        raise InputError("Training did not stop on SIGTERM.")

    def resume_training(self) -> Measurements:
        timer = StepTimerCallback()
        log = self._run_training(self._build_examples(), "ambiguous", TRAINING_STEPS + 1, timer)
        if len(timer.seconds) != 1:
            raise InputError("Training restarted instead of resuming from its checkpoint.")
        return {"steps": log}

    def run_prediction(self) -> Measurements:
        return self._time_generation(load_model(self.params.model, 0, self.directory / "adapter"))

    def _time_generation(self, vlm: VLM, sampling: BootstrapConfig | None = None) -> Measurements:
        prompt = self.params.prompt
        batch_size = self.params.compute.generation_batch
        world_size = distributed.get_world_size()
        cache_directory = self.directory / "responses"
        options: dict[str, Any] = {"description": None, "cache_directory": cache_directory}
        generate_responses(vlm, prompt, self.posts[:world_size], 1, **options)  # A warm-up.
        start = _get_synchronized_time()
        responses = generate_responses(vlm, prompt, self.posts, batch_size, 1, sampling, **options)
        seconds = _get_synchronized_time() - start
        return {"posts_per_second": world_size * len(responses) / seconds}

    def _build_examples(self) -> list[Example]:
        """Make replies as long as the prompt allows, so that no real step needs more memory."""
        prompt = self.params.prompt
        choices_by_answer = {
            answer: choices for choices, answer in prompt.enumerate_choices().items()
        }

        def build_response(post: Post, answer: int) -> Response:
            word = (" no", " yes")[answer]
            replies = [
                f"{turn.start}{word * turn.max_tokens}".strip() for turn in prompt.generated_turns
            ]
            return Response(
                post.id, 1, 0, (*replies, *choices_by_answer.get(answer, ())), 0, answer
            )

        def perturb_image(post: Post) -> PerturbedImage:
            image = add_noise(load_image(post.picture), (0.2, 0.2, 0.8, 0.8), 90, 0)
            image_path = save_image(image, self.directory)
            return PerturbedImage(str(image_path), hash_file(image_path), None, False)

        return [
            Example(build_response(post, 1), True, build_response(post, 0), perturb_image(post))
            for post in self.posts
        ]

    def _run_training(
        self, examples: list[Example], name: str, step_count: int, timer: StepTimerCallback
    ) -> list[dict[str, float]]:
        vlm = VLM(self.params.model, 0)
        adapter = create_adapter(vlm, self.params.train, 0)
        settings = Settings(**self.params.dump_shared_config(), losses=PAPER_LOSSES)
        objective = Objective(vlm, settings, self.posts)
        log = fit_adapter(
            adapter, objective, examples, 0, self.directory / name, step_count, [timer]
        )
        if not all(weight.any() for weight in adapter.parameters() if weight.requires_grad):
            raise InputError(f"Training left some LoRA weights at zero. Its log: {log}")
        save_adapter(vlm, adapter, self.directory / "adapter")
        return log


def measure_peak_memory(step: Callable[[], Measurements]) -> list[Measurements]:
    """Run `step`, and add the peak of GPU tensor memory, or on a CPU the final resident size."""
    measurements = step()
    peak_bytes = psutil.Process().memory_info().rss
    if torch.cuda.is_available():
        peak_bytes = torch.cuda.max_memory_allocated()
    return [measurements | {"memory_gb": peak_bytes / 1e9}]


def probe_devices(precision: str) -> list[Measurements]:
    hardware.probe_device()
    return [hardware.get_hardware_info(precision) | {"memory_gb": hardware.get_total_memory_gb()}]


def _get_synchronized_time() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
