"""Distributed training and generation, in two CPU processes on loopback."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from s3msd.generation.batching import generate_responses, merge_rank_responses
from s3msd.model.lora import create_adapter, load_model, save_adapter
from s3msd.pipeline.launcher import launch_distributed
from s3msd.training.checkpoints import delete_checkpoints, get_checkpoint_directory
from s3msd.training.loop import fit_adapter, hash_training_inputs
from s3msd.training.objective import Objective
from s3msd.utils import distributed
from s3msd.utils.errors import InputError
from support.factories import build_config, build_two_process_launcher

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only"),
]


def build_training_job(params, posts, examples, adapter_directory, stop_after_passes=None):
    def train_adapter():
        vlm = load_model(params.model, 1, None)
        adapter = create_adapter(vlm, params.train, 0)
        objective = Objective(vlm, params.get_method_settings("s3"), posts)
        passes = []

        def count_forward_pass(*_):
            passes.extend([1] * torch.is_grad_enabled())
            if len(passes) == stop_after_passes and distributed.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)

        def reject_state_dict_copy(*_):
            raise AssertionError("Saving a checkpoint copied the frozen weights.")

        vlm.decoder.register_forward_hook(count_forward_pass)
        if distributed.get_world_size() > 1:
            import accelerate

            accelerate.Accelerator.get_state_dict = reject_state_dict_copy
        inputs_hash = hash_training_inputs(objective, examples)
        checkpoint_directory = get_checkpoint_directory(inputs_hash, 0)
        log = fit_adapter(adapter, objective, examples, 0, checkpoint_directory)
        shards = sorted(path.name for path in checkpoint_directory.rglob("*zero_pp_rank*"))
        assert len(shards) == (2 if distributed.get_world_size() == 2 else 0)
        save_adapter(vlm, adapter, Path(adapter_directory))
        delete_checkpoints(checkpoint_directory)
        return [row | {"passes": len(passes)} for row in log]

    return train_adapter


def load_weights(adapter_directory):
    return load_file(Path(adapter_directory, "adapter_model.safetensors"))


def test_zero_2_matches_single_process_after_sigterm(tiny_model, posts, make_examples):
    # With batch_size=3 and micro_batch=1, the ranks get different loss terms, and one gets padding.
    train_config = {"epochs": 2, "batch_size": 3, "learning_rate": 2e-3, "warmup": 0}
    params = build_config(model=tiny_model(), train=train_config, compute={"micro_batch": 1})
    examples = make_examples(params)
    expected = build_training_job(params, posts, examples, "one")()

    with pytest.raises(InputError, match="step 2 was saved"):
        launch_distributed(
            build_training_job(params, posts, examples, "two", stop_after_passes=3),
            build_two_process_launcher(),
        )
    log = launch_distributed(
        build_training_job(params, posts, examples, "two"), build_two_process_launcher()
    )
    assert log[0]["passes"] == 4  # Two steps remained, with two forward passes each.
    for name in ("loss", "grad_norm", "focusing"):
        expected_values = [row.get(name) for row in expected]
        assert [row.get(name) for row in log] == pytest.approx(expected_values, 1e-3)
    torch.testing.assert_close(load_weights("two"), load_weights("one"), atol=1e-4, rtol=0)
    assert all(weight.abs().max() > 1e-3 for weight in load_weights("two").values())


def test_accelerate_trains_in_bfloat16_and_shards_posts(tiny_model, posts, make_examples):
    model = tiny_model("qwen2_vl") | {"precision": "bfloat16"}
    params = build_config(model=model, compute={"activation_checkpointing": True})
    training_job = build_training_job(params, posts, make_examples(params), "adapter")

    def generate_and_train():
        vlm = load_model(params.model, 1, None)
        responses = generate_responses(vlm, params.prompt, posts, 5, 1, sampling)
        return [(responses, [row["loss"] for row in training_job()])]

    sampling = params.bootstrap.model_copy(update={"samples": 2})
    (rank_0, losses), (rank_1, _) = launch_distributed(
        generate_and_train, build_two_process_launcher("accelerate")
    )
    assert (len(rank_0), len(rank_1)) == (7, 5)
    assert {weight.dtype for weight in load_weights("adapter").values()} == {torch.float32}
    for path in Path(".cache/responses").rglob("*.json"):
        path.unlink()
    [(responses, expected)] = generate_and_train()
    assert merge_rank_responses(rank_0 + rank_1, posts, 2) == responses
    assert losses == pytest.approx(expected, rel=0.03)
    with pytest.raises(RuntimeError, match="do not match"):
        merge_rank_responses(rank_0 + rank_0[:5], posts, 2)


def test_nf4_float16_training_matches_single_process(tiny_model, posts, make_examples):
    model = tiny_model("llava") | {"precision": "float16", "quantisation": "nf4"}
    params = build_config(model=model, train={"learning_rate": 2e-3, "warmup": 0, "epochs": 2})
    training_job = build_training_job(params, posts, make_examples(params), "adapter")
    expected = training_job()
    log = launch_distributed(training_job, build_two_process_launcher())
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in log] == pytest.approx([row[name] for row in expected], 0.02)


def test_multi_node_run_matches_single_process(tiny_model, posts, make_examples):
    params = build_config(
        model=tiny_model(), train={"learning_rate": 2e-3, "warmup": 0, "epochs": 2}
    )
    examples = make_examples(params)

    def generate_with_adapter(adapter):
        return generate_responses(load_model(params.model, 1, adapter), params.prompt, posts, 2)

    build_training_job(params, posts, examples, "one")()
    launch_distributed(
        build_training_job(params, posts, examples, "two"), build_two_process_launcher("nodes")
    )
    launcher = build_two_process_launcher("nodes")
    actual = merge_rank_responses(
        launch_distributed(lambda: generate_with_adapter("two"), launcher), posts
    )
    expected = generate_with_adapter("one")
    untrained = generate_with_adapter(None)
    assert [response.replies for response in actual] == [response.replies for response in expected]
    log_odds = [response.log_odds for response in actual]
    assert log_odds == pytest.approx([response.log_odds for response in expected], abs=1e-3)
    assert log_odds != pytest.approx([response.log_odds for response in untrained], abs=1e-3)


def test_launch_distributed_reports_worker_failure():
    def fail_on_rank_1():
        return [1 / (1 - distributed.get_rank())]

    with pytest.raises(RuntimeError, match=r"(?s)Process 1 failed.*ZeroDivisionError"):
        launch_distributed(fail_on_rank_1, build_two_process_launcher())
    with pytest.raises(InputError, match=r"status -9.*memory"):
        launch_distributed(lambda: os.kill(os.getpid(), signal.SIGKILL), sys.executable)
    with pytest.raises(InputError, match="no command 'torchrunn'"):
        launch_distributed(list, "torchrunn")
