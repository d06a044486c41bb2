import math

import pytest
import torch

from s3msd.losses import TERMS, VIEWS, LossInputs, compute_self_training_loss, focusing_loss
from s3msd.model.log_probs import TokenLogProbs
from s3msd.pipeline.preflight import validate_method_plugins
from s3msd.training.objective import Objective
from s3msd.training_sets import Example
from s3msd.utils.errors import InputError
from support import reference
from support.factories import build_config, make_response


def test_self_training_loss_matches_closed_form():
    explanation = torch.tensor([1 / 2, 1 / 4, 1 / 8]).log()
    answer = torch.tensor([1 / 64]).log()
    expected_bits = {
        (): 1 + 2 + 3 + 6,  # Eq. 3, as in the paper.
        (False, "mean"): (1 + 2 + 3 + 6) / 4,
        (True, "mean"): (2 + 6) / 2,
        (True, "sum"): (2 + 6) / 2 * 4,
    }
    for options, bits in expected_bits.items():
        loss = compute_self_training_loss(explanation, answer, *options)
        assert loss == pytest.approx(bits * math.log(2))


def test_calibration_conditions_on_incorrect_response():
    views = {"clean": [-1.0, -2.0], "corrected": [-10.0, -20.0], "wrong": [-100.0, -200.0]}
    policy = {view: TokenLogProbs(*torch.tensor(values).split(1)) for view, values in views.items()}
    scores = LossInputs(policy, {}, 1, weight_answer=False, over_tokens="sum")
    assert [TERMS[name].loss(scores) for name in ("self_training", "calibration")] == [3, 30]
    correct = make_response("a", 1)
    incorrect = make_response("a", 0)
    [view] = TERMS["calibration"].views
    assert VIEWS[view](Example(correct, True, incorrect)) == (correct, incorrect, None, None)


def test_focusing_loss_matches_closed_form():
    # The log-ratios (clean, noised) are (2, -3) for the first post and (-1, 1) for the second.
    values = [[-10.0, -21.0], [-15.0, -19.0], [-12.0, -20.0], [-12.0, -20.0]]
    expected = (math.log(1 + math.exp(-0.5 * 5)) + math.log(1 + math.exp(0.5 * 2))) / 2
    assert focusing_loss(*map(torch.tensor, values), beta=0.5) == pytest.approx(expected)


def test_focusing_loss_is_finite_at_extreme_margin():
    zero = torch.zeros(1)
    assert focusing_loss(zero - 1e4, zero, zero, zero, beta=1.0) == pytest.approx(1e4)


def test_check_names_reports_unknown_loss():
    params = build_config(methods={"s3": {"losses": {"focussing": 1}}})
    with pytest.raises(InputError, match=r"methods\.s3\.losses\.focussing"):
        validate_method_plugins(params)


def compute_unpacked_log_probs(objective, example, view, image_path):
    dialogue = objective.encode_dialogue(example, view)
    return reference.compute_log_probs(objective.vlm, dialogue, image_path)


def test_objective_matches_unpacked_loss_and_gradients(model_type, load_vlm, posts, make_examples):
    weights = {"self_training": 1.0, "calibration": 0.5, "focusing": 2.0}
    vlm, params = load_vlm(model_type, methods={"s3": {"losses": weights}}, train={"beta": 0.1})
    adapter = reference.create_nonzero_adapter(vlm, params)
    objective = Objective(vlm, params.get_method_settings("s3"), posts)
    objective.reference_log_probs = {post.id: {"clean": -90.0, "noised": -93.0} for post in posts}
    examples = make_examples(params)

    expected = []
    for post, example in zip(posts, examples, strict=True):
        clean = compute_unpacked_log_probs(objective, example, "clean", post.picture)
        total = -(clean[:-1].mean() + clean[-1]) / 2 * example.kept
        if example.wrong:
            corrected = compute_unpacked_log_probs(objective, example, "corrected", post.picture)
            noisy = compute_unpacked_log_probs(objective, example, "noised", example.noised.picture)
            total = total - 0.5 * (corrected[:-1].mean() + corrected[-1]) / 2
            total = total + 2 * torch.log1p(torch.exp(-0.1 * (clean.sum() - noisy.sum() - 3)))
        expected.append(total)

    actual, _ = objective(examples)
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=1e-4)
    trainable = [weight for weight in adapter.parameters() if weight.requires_grad]
    actual_gradients = torch.autograd.grad(sum(actual), trainable)
    expected_gradients = torch.autograd.grad(sum(expected), trainable)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-3)


def test_baseline_losses_match_closed_form():
    clean = TokenLogProbs(torch.tensor([-1.0, -2.0]), torch.tensor([-0.5]))
    rejected = TokenLogProbs(torch.tensor([-6.0]), torch.tensor([-1.0]))
    reference_log_probs = {"clean": torch.tensor(-4.5), "wrong": torch.tensor(-5.0)}
    scores = LossInputs({"clean": clean, "wrong": rejected}, reference_log_probs, 0.5, True)
    # The log-ratio is 1 for the chosen response and -2 for the rejected one.
    expected = {
        "anchor": math.log(1 + math.exp(-0.5)),
        "text_dpo": math.log(1 + math.exp(-1.5)),
        "labels": 0.5,
        "explanation": 1.5,
    }
    assert {name: TERMS[name].loss(scores).item() for name in expected} == pytest.approx(expected)


def test_objective_supports_sum_over_tokens(load_vlm, posts, make_examples):
    methods = {"both": {"losses": {"self_training": 1, "calibration": 1}}}
    vlm, params = load_vlm(
        methods=methods, train={"over_tokens": "sum"}, guards={"weight_answer": False}
    )
    objective = Objective(vlm, params.get_method_settings("both"), posts)
    example = make_examples(params)[2]
    expected = -sum(
        compute_unpacked_log_probs(objective, example, view, posts[2].picture).sum()
        for view in ("clean", "corrected")
    )
    assert objective([example])[0].item() == pytest.approx(expected.item(), rel=1e-4)
