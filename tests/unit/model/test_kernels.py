"""The matmul attention and the fused LoRA layer, against SDPA and PEFT's layer."""

from types import SimpleNamespace

import pytest
import torch

from s3msd.generation.batching import generate_responses
from s3msd.model.kernels import compute_matmul_attention
from s3msd.training.objective import Objective
from s3msd.utils import hardware
from support import reference


def test_matmul_attention_equals_masked_grouped_query_sdpa():
    torch.manual_seed(0)
    query, key, value = (torch.randn(2, head_count, 5, 8) for head_count in (6, 2, 2))
    mask = torch.full((5, 5), -torch.inf).triu(1)
    module = SimpleNamespace(training=False)
    actual, weights = compute_matmul_attention(module, query, key, value, mask)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(actual, expected.transpose(1, 2))
    assert not weights.triu(1).any()


@pytest.mark.parametrize("model_type", ["smolvlm", "blip2"])
def test_kernels_preserve_losses_gradients_and_responses(
    model_type, load_vlm, posts, make_examples, monkeypatch
):
    def compute_outputs(attention, is_fused):
        monkeypatch.setattr(hardware, "select_attention", lambda *_: attention)
        vlm, params = load_vlm(model_type, compute={"feature_cache_gb": 0})
        adapter = reference.create_nonzero_adapter(vlm, params)
        assert vlm.is_fast
        assert vlm.decoder.config._attn_implementation == attention
        if not is_fused:
            for layer in vlm.decoder.modules():
                vars(layer).pop("forward", None)
        objective = Objective(vlm, params.get_method_settings("no-self-focusing"), posts)
        losses, _ = objective(make_examples(params))
        losses.sum().backward()
        gradients = [weight.grad for weight in adapter.parameters() if weight.requires_grad]
        vlm.identity += attention  # Otherwise the second call would read the response cache.
        return losses, gradients, generate_responses(vlm, params.prompt, posts, 3)

    *expected_tensors, expected_responses = compute_outputs("sdpa", is_fused=False)
    *actual_tensors, actual_responses = compute_outputs("matmul", is_fused=True)
    torch.testing.assert_close(actual_tensors, expected_tensors, atol=1e-4, rtol=1e-3)
    for actual, expected in zip(actual_responses, expected_responses, strict=True):
        assert actual.replies == expected.replies
        assert actual.log_odds == pytest.approx(expected.log_odds, abs=1e-4)
