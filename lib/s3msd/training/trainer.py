"""TRL's `SFTTrainer`, configured to minimize `Objective` for any world size."""

import logging
import math
import os
import shutil
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from safetensors import SafetensorError
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from s3msd.records import sort_by_image
from s3msd.training.checkpoints import CHECKPOINT_PREFIX
from s3msd.training.loss_scaler import LossScaler
from s3msd.training.objective import Metrics, Objective
from s3msd.training.sampler import MicroBatchPlan
from s3msd.training_sets import Example
from s3msd.utils import distributed
from s3msd.utils.errors import InputError, TrainingInterrupted, translate_oom_error
from s3msd.utils.io import read_json, write_atomically, write_json
from s3msd.utils.progress import create_progress_bar, log_status

ZERO_2 = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}
"""With no precision set, DeepSpeed casts neither the frozen nor the LoRA weights."""


class S3Trainer(SFTTrainer):
    # The loss is a micro-batch mean, which the trainer must divide by the accumulation steps.
    loss_is_scaled_for_ga = False
    progress_bar: Any
    is_signal_received: Callable[[], bool]

    def __init__(
        self,
        adapter: Any,
        objective: Objective,
        examples: list[Example],
        batches: list[list[int]],
        seed: int,
        checkpoint_directory: Path,
        callbacks: Sequence[Any],
    ) -> None:
        settings = objective.settings
        plan = MicroBatchPlan.create(
            settings.train.batch_size, distributed.get_world_size(), settings.compute.micro_batch
        )
        costs = [len(objective.get_required_views(example)) for example in examples]
        # The trainer warns that it aligns special tokens for `generate`, which is unused, and
        # that a checkpoint has another micro-batch size, which does not change the updates.
        logging.getLogger("transformers.trainer_utils").setLevel(logging.ERROR)
        super().__init__(
            model=adapter,
            args=_build_sft_config(objective, plan, len(batches), seed, checkpoint_directory),
            train_dataset=Dataset.from_list(plan.build_weighted_rows(batches, costs)),
            data_collator=lambda rows: {"rows": rows},
            processing_class=objective.vlm.tokenizer,
            callbacks=list(callbacks),
        )
        if distributed.get_world_size() > 1 and not self.is_deepspeed_enabled:
            raise InputError("compute.launcher: its options disable DeepSpeed. Try torchrun.")
        self.remove_callback(PrinterCallback)
        # Distributed wrappers hook `forward`, so the objective has to run inside it.
        adapter.forward = objective
        self.objective = objective
        self.examples = examples
        self.step_count = len(batches)
        self.checkpoint_directory = checkpoint_directory
        self.loss_scaler = LossScaler(adapter) if objective.vlm.dtype == torch.float16 else None
        self.step_metrics: list[Metrics] = []
        self.should_stop = False

    def precompute_reference_log_probs(self) -> None:
        """Score π_ref with the model before its first update, so that it needs no second copy."""
        objective = self.objective
        examples = {
            example.right.id: example
            for example in self.examples
            if objective.get_required_views(example, for_reference=True)
        }
        posts = sort_by_image(objective.posts[post_id] for post_id in examples)  # Shared prefixes.
        batch_size = 4 * objective.settings.compute.micro_batch  # No activations are stored.
        ordered = (examples[post.id] for post in posts)
        batches = {
            self.checkpoint_directory / f"reference-{batch_size}-{index}.json": batch
            for index, batch in enumerate(batched(ordered, batch_size))
        }
        local_paths = distributed.get_rank_shard(list(batches))
        with create_progress_bar("Reference pass", len(local_paths)) as progress_bar:
            for path in local_paths:
                if not path.exists():
                    write_json(path, objective.compute_reference_log_probs(list(batches[path])))
                progress_bar.update()
        self.accelerator.wait_for_everyone()
        for path in batches:
            objective.reference_log_probs |= read_json(path)

    def run_training(self) -> list[dict[str, float]]:
        """Train, from the last checkpoint if there is one. Return each step's metrics."""
        checkpoint = max(self.checkpoint_directory.glob(f"{CHECKPOINT_PREFIX}*"), default=None)
        if checkpoint:
            step = int(checkpoint.name.removeprefix(CHECKPOINT_PREFIX))
            log_status(f"Resuming from step {step}.")
        with (
            create_progress_bar("Training", self.step_count) as self.progress_bar,
            defer_termination() as self.is_signal_received,
        ):
            self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            if self._is_stop_requested():  # The signal may arrive during the last save.
                raise TrainingInterrupted(
                    "Interrupted; the last step was saved. Run again to resume."
                )
        return list(self.state.log_history) if distributed.get_rank() == 0 else []

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        # An all-padding micro-batch still needs a backward pass: the other ranks block on it.
        rows = [row for row in inputs["rows"] if row["weight"]] or inputs["rows"][:1]
        losses, metrics = model([self.examples[row["index"]] for row in rows])
        if rows[0]["weight"]:
            self.step_metrics += metrics
        weighted = [loss * row["weight"] for loss, row in zip(losses, rows, strict=True)]
        loss = torch.stack(weighted).sum() / len(inputs["rows"])
        return self.loss_scaler.scale_loss(loss) if self.loss_scaler else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log a step's metrics and decide whether to checkpoint. Runs on every rank."""
        if "train_runtime" in logs:  # The summary after the last step.
            return
        step = self.state.global_step
        logs |= self._aggregate_metrics()
        logs.pop("epoch", None)
        for name, value in logs.items():
            if not math.isfinite(value):
                raise InputError(
                    f"Training stopped at step {step}: {name} is {value}. "
                    "Lower the learning_rate or the weights in `methods`, or use float32."
                )
        self.state.log_history.append({"step": step, **logs})
        self.callback_handler.on_log(self.args, self.state, self.control, logs)

        names = ("loss", *self.objective.terms)
        postfix = ", ".join(f"{name} {logs[name]:.2f}" for name in names if name in logs)
        self.progress_bar.set_postfix_str(postfix, refresh=False)
        self.progress_bar.update(step - self.progress_bar.n)
        self.should_stop = self._is_stop_requested()
        # After resuming, the trainer would use the checkpoint's `save_steps`.
        is_due = step % self.objective.settings.compute.checkpoint_steps == 0
        self.control.should_save = is_due or step == self.step_count or self.should_stop

    def _aggregate_metrics(self) -> dict[str, float]:
        """Average each metric over this step's examples that have it, across ranks."""
        local_rows = [
            {name: value.item() for name, value in row.items()} for row in self.step_metrics
        ]
        self.step_metrics = []
        if self.loss_scaler:
            local_rows.append({"overflowed": self.loss_scaler.update_scale()})
        values_by_name = defaultdict(list)
        for row in gather_object(local_rows):
            for name, value in row.items():
                values_by_name[name].append(value)
        return {name: fmean(values) for name, values in values_by_name.items()}

    def _is_stop_requested(self) -> bool:
        return any(gather_object([self.is_signal_received()]))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step = self.state.global_step
        directory = self.checkpoint_directory
        partial_checkpoint = directory / f"checkpoint-{step}"
        try:
            super()._save_checkpoint(model, trial)
        except (OSError, RuntimeError, SafetensorError) as error:
            shutil.rmtree(partial_checkpoint, ignore_errors=True)
            raise translate_oom_error(error) or InputError(
                f"Could not write the checkpoint of step {step} under {directory}: {error}\n"
                "If the disk is full, free some space. Run again to resume."
            ) from None
        self.accelerator.wait_for_everyone()
        if distributed.get_rank() == 0:
            previous_checkpoints = list(directory.glob(f"{CHECKPOINT_PREFIX}*"))
            with write_atomically(directory / f"{CHECKPOINT_PREFIX}{step:08}") as temporary_path:
                partial_checkpoint.rename(temporary_path)
            for path in previous_checkpoints:
                shutil.rmtree(path)
        self.accelerator.wait_for_everyone()
        if self.should_stop:
            raise TrainingInterrupted(f"Interrupted; step {step} was saved. Run again to resume.")

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Skip under DeepSpeed: it saves LoRA, and this would copy frozen weights to the host."""
        if not self.is_deepspeed_enabled:
            super().save_model(*args, **kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Skip the model card, since checkpoints are temporary."""


@contextmanager
def defer_termination() -> Iterator[Callable[[], bool]]:
    """Catch SIGINT and SIGTERM, and yield a function that returns whether one was received.

    The caller should then save a checkpoint and raise. A second SIGINT raises at once.
    """
    stop_requested = threading.Event()

    def handle_signal(signal_number: int, _: object) -> None:
        if stop_requested.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_requested.set()

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_requested.is_set
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _build_sft_config(
    objective: Objective, plan: MicroBatchPlan, step_count: int, seed: int, directory: Path
) -> Any:
    train = objective.settings.train
    compute = objective.settings.compute
    config = SFTConfig(
        output_dir=str(directory),
        num_train_epochs=1,  # `build_batch_schedule` concatenates the epochs.
        train_sampling_strategy="sequential",
        per_device_train_batch_size=plan.micro_batch_size,
        gradient_accumulation_steps=plan.accumulation_steps,
        deepspeed=_build_deepspeed_config(objective.vlm.device),
        learning_rate=train.learning_rate,
        lr_scheduler_type="linear",
        warmup_steps=int(train.warmup * step_count),
        weight_decay=train.weight_decay,
        max_grad_norm=train.max_grad_norm,
        seed=seed,
        use_cpu=objective.vlm.device.type == "cpu",
        bf16=False,  # The model is already cast, and the LoRA weights stay in float32.
        activation_checkpointing=compute.activation_checkpointing,
        activation_checkpointing_kwargs={"use_reentrant": False},
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",  # `log` decides when to save.
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to="none",
    )
    # One process that sees several GPUs would otherwise be wrapped in DataParallel.
    config._n_gpu = min(config.n_gpu, 1)
    return config


def _build_deepspeed_config(device: torch.device) -> dict[str, Any] | None:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if distributed.get_world_size() == 1:
        return None
    if device.type == "cpu":
        import deepspeed

        # Use gloo: the shared-memory transport takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return ZERO_2
