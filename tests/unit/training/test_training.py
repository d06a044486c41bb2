import math
import os
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path
from signal import SIGINT, raise_signal
from typing import Any, NamedTuple

import pytest
import torch

from s3msd import losses
from s3msd.generation.batching import generate_responses
from s3msd.model.lora import create_adapter, load_adapter, save_adapter
from s3msd.pipeline.launcher import launch_distributed
from s3msd.training.checkpoints import delete_checkpoints, get_checkpoint_directory
from s3msd.training.loop import fit_adapter, hash_training_inputs
from s3msd.training.objective import Objective
from s3msd.training.trainer import S3Trainer
from s3msd.training_sets import Example, build_supervised_examples
from s3msd.utils import hardware
from s3msd.utils.errors import InputError, TrainingInterrupted
from support import reference
from support.factories import ROOT, import_notebook_definitions

FAST_TRAIN_CONFIG = {"epochs": 2, "batch_size": 4, "learning_rate": 5e-3, "warmup": 0}


class TrainingResult(NamedTuple):
    vlm: Any
    adapter: Any
    params: Any
    log: list[dict[str, float]]


@pytest.fixture
def train_model(load_vlm, posts, make_examples):
    """A function that trains a tiny model, and then deletes its checkpoints."""

    def run_training(
        model_type="smolvlm",
        initial_adapter=None,
        method="s3",
        example_count=None,
        train=None,
        before_cleanup=lambda: None,
        **overrides,
    ):
        vlm, params = load_vlm(model_type, train=FAST_TRAIN_CONFIG | (train or {}), **overrides)
        if initial_adapter:
            adapter = load_adapter(vlm, initial_adapter, True)
        else:
            adapter = create_adapter(vlm, params.train, 0)
        objective = Objective(vlm, params.get_method_settings(method), posts)
        examples = make_examples(params)[:example_count]
        directory = get_checkpoint_directory(hash_training_inputs(objective, examples), 0)
        log = fit_adapter(adapter, objective, examples, 0, directory)
        before_cleanup()
        delete_checkpoints(directory)
        return TrainingResult(vlm, adapter, params, log)

    return run_training


def copy_lora_weights(adapter):
    return {
        name: weight.detach().clone()
        for name, weight in adapter.named_parameters()
        if "lora_" in name
    }


def get_metric(log, name):
    return [row[name] for row in log]


def generate_log_odds(vlm, params, posts):
    return [response.log_odds for response in generate_responses(vlm, params.prompt, posts, 6)]


@pytest.mark.parametrize("model_type", ["smolvlm", "qwen3_vl", "blip2"])
def test_training_updates_only_decoder_lora(model_type, train_model, load_vlm, posts):
    vlm, adapter, params, log = train_model(model_type)
    assert {"self_training", "calibration", "focusing"} <= {name for row in log for name in row}
    lora_weights = copy_lora_weights(adapter)
    assert all(vlm.decoder_path in name for name in lora_weights)
    assert all(weight.any() for weight in lora_weights.values())
    base_weights = load_vlm(model_type)[0].model.state_dict()
    for name, weight in vlm.model.state_dict().items():
        assert "lora_" in name or torch.equal(weight, base_weights[name.replace(".base_layer", "")])

    save_adapter(vlm, adapter, Path("adapter"))
    merged, _ = load_vlm(model_type)
    load_adapter(merged, Path("adapter"))
    expected = generate_log_odds(vlm, params, posts)
    assert generate_log_odds(merged, params, posts) == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("error:Could not find a config file")  # PEFT warns of a Hub request.
@pytest.mark.parametrize("model_type", ["blip2"])
def test_focusing_starts_at_ln_2_in_each_iteration(model_type, train_model):
    vlm, adapter, _, first_log = train_model(model_type)
    save_adapter(vlm, adapter, Path("adapter"))
    second_log = train_model(model_type, initial_adapter=Path("adapter")).log
    for log in (first_log, second_log):
        assert log[0]["focusing"] == pytest.approx(math.log(2), abs=1e-4)
        assert log[-1]["focusing"] != pytest.approx(math.log(2), abs=1e-4)


def test_focusing_increases_margin(train_model, load_vlm, posts, make_examples):
    methods = {"focus": {"losses": {"focusing": 1}}}
    trained, _, params, log = train_model(method="focus", methods=methods, train={"epochs": 8})
    examples = make_examples(params)[2:]
    compute_margin = import_notebook_definitions("05_evaluate").compute_focusing_margin

    def compute_margins(vlm):
        return [
            compute_margin(vlm, params.prompt, post, example.right, example.noised)
            for post, example in zip(posts[2:], examples, strict=True)
        ]

    before = compute_margins(load_vlm()[0])
    after = compute_margins(trained)
    assert len(before) == 4
    assert all(new > old + 0.5 for old, new in zip(before, after, strict=True))
    assert log[0]["margin"] == pytest.approx(sum(before) / 4, abs=1e-3)

    untrained = Objective(load_vlm()[0], params.get_method_settings("focus"), posts)
    answer_margins = [
        untrained.compute_log_probs(example, "clean").answer
        - untrained.compute_log_probs(example, "noised").answer
        for example in examples
    ]
    assert log[0]["answer_margin"] == pytest.approx(float(sum(answer_margins)) / 4, abs=1e-3)
    remainder = log[0]["margin"] - log[0]["answer_margin"]
    assert log[0]["explanation_margin"] == pytest.approx(remainder, abs=1e-3)


@pytest.mark.parametrize(("min_steps", "expected_steps"), [(0, 2), (1, 2), (5, 5)])
def test_min_steps_repeats_small_set(train_model, min_steps, expected_steps):
    log = train_model(method="star", example_count=3, train={"min_steps": min_steps}).log
    assert len(log) == expected_steps


def test_training_accepts_empty_ambiguous_set(train_model):
    log = train_model(example_count=2, train={"epochs": 6}).log
    assert log[-1]["self_training"] < log[0]["self_training"]
    assert not any("focusing" in row or "calibration" in row for row in log)


def test_empty_training_set_leaves_adapter_unchanged(train_model):
    _, adapter, _, log = train_model(example_count=0)
    assert log == []
    lora_weights = copy_lora_weights(adapter)
    assert not any(weight.any() for name, weight in lora_weights.items() if "lora_B" in name)


@pytest.mark.parametrize("compute", [{"micro_batch": 1}, {"activation_checkpointing": True}])
def test_compute_settings_preserve_updates(train_model, compute):
    # With five examples and one epoch, the last batch is mostly padding.
    expected = train_model(example_count=5, train={"epochs": 1}).log
    actual = train_model(example_count=5, train={"epochs": 1}, compute=compute).log
    for name in ("loss", "grad_norm"):
        assert get_metric(actual, name) == pytest.approx(get_metric(expected, name), 1e-3)


def test_method_learning_rate_overrides_shared_config(train_model):
    methods = {"slow": {"losses": {"self_training": 1}, "learning_rate": 1e-3}}
    actual = train_model(method="slow", methods=methods).log
    expected = train_model(method="star", train={"learning_rate": 1e-3}).log
    assert actual == expected != train_model(method="star", methods=methods).log


def test_objective_avoids_device_sync_after_forward(load_vlm, posts, make_examples, monkeypatch):
    vlm, params = load_vlm()
    objective = Objective(vlm, params.get_method_settings("s3"), posts)
    objective.reference_log_probs = objective.compute_reference_log_probs(make_examples(params)[2:])

    def disable_host_reads(*_):
        for name in ("item", "tolist", "__float__", "__bool__", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, lambda *_: pytest.fail("sync"), raising=False)

    vlm.decoder.register_forward_hook(disable_host_reads)
    assert len(objective(make_examples(params))[0]) == 6


def test_sigint_during_last_save_interrupts_training(train_model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Interrupted"):
        patch.setattr(S3Trainer, "create_model_card", lambda *_, **__: raise_signal(SIGINT))
        train_model()
    assert len(list(Path(".cache").rglob("complete-checkpoint-00000003"))) == 1


def test_local_launch_hides_inherited_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert launch_distributed(lambda: [os.environ.get("LOCAL_RANK")], None) == [None]


def test_log_probs_do_not_retain_model(load_vlm, posts, make_examples):
    def score_example():
        vlm, params = load_vlm()
        create_adapter(vlm, params.train, 0)
        objective = Objective(vlm, params.get_method_settings("s3"), posts)
        log_probs = objective.compute_log_probs(make_examples(params)[0], "clean")
        return log_probs, [weakref.ref(weight) for weight in vlm.model.parameters()]

    _log_probs, weight_refs = score_example()
    hardware.release_memory()
    assert [weight_ref() for weight_ref in weight_refs] == [None] * len(weight_refs) != []


def test_padding_rows_have_zero_weight(train_model):
    log = train_model(method="star", example_count=1, train={"epochs": 1}).log
    assert log[0]["loss"] == pytest.approx(log[0]["self_training"] / 4, abs=1e-3)


def test_bfloat16_loss_approximates_float32(train_model):
    expected = train_model(model={"precision": "float32"}).log
    actual = train_model(model={"precision": "bfloat16"}).log
    assert get_metric(actual, "loss") == pytest.approx(get_metric(expected, "loss"), 0.1)


def test_loss_scaler_prevents_underflow(train_model, monkeypatch):
    def compute_grad_norm(precision):
        methods = {"small": {"losses": {"self_training": 1e-5}}}
        log = train_model(method="small", methods=methods, model={"precision": precision}).log
        return log[0]["grad_norm"]

    expected = compute_grad_norm("float32")
    assert compute_grad_norm("float16") == pytest.approx(expected, 0.02)
    monkeypatch.setattr("s3msd.training.loss_scaler.INITIAL_SCALE", 1)
    assert compute_grad_norm("float16") != pytest.approx(expected, 0.02)


def test_loss_scaler_backs_off_or_raises_on_overflow(train_model, monkeypatch):
    overrides = {"model": {"precision": "float16"}, "train": {"epochs": 10}}
    monkeypatch.setattr("s3msd.training.loss_scaler.INITIAL_SCALE", 2**24)
    _, adapter, _, log = train_model(**overrides)
    assert (log[0]["overflowed"], log[-1]["overflowed"]) == (1, 0)
    lora_weights = copy_lora_weights(adapter)
    assert all(weight.isfinite().all() and weight.any() for weight in lora_weights.values())
    monkeypatch.setattr("s3msd.training.loss_scaler.INITIAL_SCALE", 2)
    with pytest.raises(InputError, match="overflow in float16"):
        train_model(method="large", methods={"large": {"losses": {"labels": 1e9}}}, **overrides)


@pytest.mark.parametrize("model_type", ["llava"])
def test_nf4_adapter_trains_and_reloads(model_type, train_model, load_vlm, posts, monkeypatch):
    import bitsandbytes as bnb

    # With AVX512-BF16, the reference pass would repack the layers into an inference-only layout.
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    nf4_config = {"quantisation": "nf4"}
    vlm, adapter, params, log = train_model(model_type, model=nf4_config)
    layer_names = [
        name for name, module in vlm.model.named_modules() if isinstance(module, bnb.nn.Linear4bit)
    ]
    lora_weights = copy_lora_weights(adapter)
    assert all(name.startswith(vlm.decoder_path) for name in layer_names)
    assert 2 * len(layer_names) == len(lora_weights)
    assert log[0]["focusing"] == pytest.approx(math.log(2), abs=1e-4)
    assert all(weight.any() for weight in lora_weights.values())

    save_adapter(vlm, adapter.eval(), Path("adapter"))
    quantized, _ = load_vlm(model_type, model=nf4_config)
    unquantized, _ = load_vlm(model_type)
    for model in (quantized, unquantized):
        load_adapter(model, Path("adapter"))
    expected = generate_log_odds(vlm, params, posts)
    assert generate_log_odds(quantized, params, posts) == pytest.approx(expected, abs=1e-4)
    assert generate_log_odds(unquantized, params, posts) != pytest.approx(expected, abs=1e-2)


def test_load_adapter_ignores_default_gpu(train_model, load_vlm, monkeypatch):
    vlm, adapter, *_ = train_model(example_count=0)
    save_adapter(vlm, adapter, Path("adapter"))
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cuda:99")
    reloaded = load_adapter(load_vlm()[0], Path("adapter"), True)
    assert copy_lora_weights(reloaded).keys() == copy_lora_weights(adapter).keys()


def test_method_guards_override_shared_config(train_model):
    guards = {"weight_answer": False}
    methods = {"unweighted": {"losses": {"self_training": 1}, "guards": guards}}
    actual = train_model(method="unweighted", methods=methods).log
    expected = train_model(method="star", guards=guards).log
    assert actual == expected != train_model(method="star").log


def test_nan_loss_raises_before_checkpoint(train_model, monkeypatch):
    nan_term = losses.LossTerm(
        lambda _: True, ("clean",), lambda scores: scores.policy["clean"].total * math.nan
    )
    monkeypatch.setitem(losses.TERMS, "calibration", nan_term)
    with pytest.raises(InputError, match=r"step 1: .* is nan"):
        train_model(compute={"checkpoint_steps": 1})
    assert not list(Path(".cache").rglob("complete-checkpoint-*"))


def test_adapter_reproduces_logits_in_new_process(train_model, posts):
    vlm, adapter, params, _ = train_model()
    save_adapter(vlm, adapter, Path("adapter"))
    tokens = [5, -1, -1, -1, -1, 40, 41, 42]
    script = f"""
import sys, pathlib, torch
sys.path.insert(0, {str(ROOT / "tests")!r})
from support.reference import compute_logits
from s3msd.model.lora import load_adapter
from s3msd.model.vlm import VLM
from s3msd.config.settings import ModelConfig
vlm = VLM({params.model!r}, 0)
base = compute_logits(vlm, {tokens}, {posts[0].picture!r})
load_adapter(vlm, pathlib.Path("adapter"))
torch.save((base, compute_logits(vlm, {tokens}, {posts[0].picture!r})), "logits.pt")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    base, reloaded = torch.load("logits.pt")
    expected = reference.compute_logits(vlm, tokens, posts[0].picture).detach()
    torch.testing.assert_close(reloaded, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(base, expected, atol=1e-2)


@pytest.mark.parametrize(("train", "should_resume"), [({}, True), ({"beta": 0.2}, False)])
def test_resume_after_failed_save_requires_same_config(train_model, capsys, train, should_resume):
    def raise_disk_full():
        raise OSError("No space left on device")

    expected = train_model(train=train)
    with pytest.raises(OSError, match="No space"):
        train_model(before_cleanup=raise_disk_full)
    actual = train_model(train=train)
    assert ("Resuming from step 3" in capsys.readouterr().out) == should_resume
    assert actual.log == expected.log
    torch.testing.assert_close(
        copy_lora_weights(actual.adapter), copy_lora_weights(expected.adapter), atol=0, rtol=0
    )


def test_anchor_increases_clean_log_prob(train_model):
    baseline_log = train_model(train={"epochs": 6}).log
    anchor_log = train_model(methods={"s3": {"losses": {"anchor": 1}}}, train={"epochs": 6}).log
    assert anchor_log[0]["anchor"] == pytest.approx(math.log(2), abs=1e-4)
    assert anchor_log[-1]["clean_log_prob"] > baseline_log[-1]["clean_log_prob"]


def test_text_dpo_and_label_only_score_expected_views(load_vlm, posts, make_examples):
    vlm, params = load_vlm()
    example = make_examples(params)[2]
    text_dpo = Objective(vlm, params.get_method_settings("text-dpo"), posts)
    assert text_dpo.get_required_views(example) == ["clean", "noised", "wrong"]
    assert "rain." in text_dpo.render_transcript(example, "wrong")
    assert "rain." not in text_dpo.render_transcript(example, "clean")

    label_only = Objective(vlm, params.get_method_settings("label-only"), posts)
    [labeled] = build_supervised_examples(posts[1:2], with_explanations=False)
    expected_suffix = (
        'Caption: "lovely pet great" Is the caption sarcastic?<end_of_utterance>\nAssistant:⟦ Yes⟧'
    )
    assert label_only.render_transcript(labeled, "clean").endswith(expected_suffix)
    # Evaluation scores the same tokens as training.
    [response] = generate_responses(vlm, params.get_prompt("label-only"), posts[1:2], 1)
    no_loss, yes_loss = (
        label_only([Example(replace(labeled.right, answer=answer), True)])[0] for answer in (0, 1)
    )
    assert response.log_odds == pytest.approx((no_loss - yes_loss).item(), abs=1e-4)


def test_bfloat16_reload_preserves_small_update(load_vlm):
    vlm, params = load_vlm(model={"precision": "bfloat16"})
    adapter = create_adapter(vlm, params.train, 0)
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    save_adapter(vlm, adapter, Path("adapter"))
    reloaded, _ = load_vlm(model={"precision": "bfloat16"})
    load_adapter(reloaded, Path("adapter"))
    inputs = torch.randn(64, 32, dtype=torch.bfloat16)
    trained_layer = vlm.decoder.layers[0].mlp.up_proj
    actual = reloaded.decoder.layers[0].mlp.up_proj(inputs)
    assert torch.equal(actual, trained_layer(inputs))
    assert not torch.equal(actual, trained_layer.base_layer(inputs))


@pytest.mark.parametrize(("dpo_over", "fraction"), [("batch", 4 / 6), ("set", 1)])
def test_dpo_over_selects_denominator(load_vlm, posts, make_examples, dpo_over, fraction):
    methods = {"custom": {"losses": {"self_training": 1e-9, "focusing": 1}}}
    vlm, params = load_vlm(train={"batch_size": 6, "dpo_over": dpo_over}, methods=methods)
    adapter = create_adapter(vlm, params.train, 0)
    objective = Objective(vlm, params.get_method_settings("custom"), posts)
    [metrics] = fit_adapter(adapter, objective, make_examples(params), 0, Path("checkpoints"))
    assert metrics["loss"] == pytest.approx(fraction * math.log(2), abs=1e-3)


def test_checkpoint_directory_differs_between_clones(load_vlm, posts, make_examples, monkeypatch):
    vlm, params = load_vlm()
    objective = Objective(vlm, params.get_method_settings("s3"), posts)
    input_hash = hash_training_inputs(objective, make_examples(params))
    directory = get_checkpoint_directory(input_hash, 0)
    assert get_checkpoint_directory(input_hash, 0) == directory
    Path("clone").mkdir()
    monkeypatch.chdir("clone")
    assert get_checkpoint_directory(input_hash, 0) != directory


def interrupt_after_step(monkeypatch, step):
    monkeypatch.setattr(
        S3Trainer, "_is_stop_requested", lambda self: self.state.global_step == step
    )


def test_resume_applies_new_micro_batch_and_checkpoint_steps(train_model, monkeypatch, capsys):
    train = {"epochs": 4}
    _, uninterrupted, *_ = train_model(train=train)
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        interrupt_after_step(patch, 1)
        train_model(train=train, compute={"micro_batch": 4, "checkpoint_steps": 100})

    saved_steps = []
    monkeypatch.setattr(
        S3Trainer, "create_model_card", lambda self, **_: saved_steps.append(self.state.global_step)
    )
    _, resumed, *_ = train_model(train=train, compute={"micro_batch": 1, "checkpoint_steps": 2})
    assert "Resuming from step 1." in capsys.readouterr().out
    assert saved_steps == [2, 4, 6]
    torch.testing.assert_close(
        copy_lora_weights(resumed), copy_lora_weights(uninterrupted), atol=1e-4, rtol=0
    )
    assert list(Path(".cache/training").iterdir()) == []


@pytest.mark.parametrize(("stage", "expected_count"), [("train", 0), (None, 1)])
def test_finished_stage_deletes_outdated_checkpoint(
    train_model, monkeypatch, stage, expected_count
):
    if stage:
        monkeypatch.setenv("DVC_STAGE", stage)
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        interrupt_after_step(patch, 1)
        train_model(train={"beta": 0.2})
    train_model()
    assert len(list(Path(".cache/training").iterdir())) == expected_count


def test_full_disk_keeps_previous_checkpoint(train_model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TrainingInterrupted):
        interrupt_after_step(patch, 1)
        train_model()
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda value, *_, **__: save(value, "/dev/full"))
    with pytest.raises(InputError, match=r"(?s)checkpoint of step 3 .*disk is full"):
        train_model()
    directories = [path.name for path in Path(".cache/training").glob("*/*/*/")]
    assert directories == ["complete-checkpoint-00000001"]
