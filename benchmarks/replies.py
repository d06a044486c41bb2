"""Time sampling replies of uneven length with an adapter, against transformers' `generate`.

Both start from encoded images. `generate` has the tuned recipe's settings, and the adapter merged
into its weights. So that both generate as many tokens, a reply ends only at its own limit, and the
limits are spread evenly up to 96 tokens.
"""

import argparse
import math
import tempfile
import time
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
from peft import PeftModel
from transformers import StoppingCriteriaList

import tuned
from s3msd.config.pipeline import PipelineConfig
from s3msd.generation.generator import ResponseGenerator
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.lora import create_adapter, load_model, save_adapter
from s3msd.model.vlm import VLM
from s3msd.records import Response
from s3msd.utils import hardware
from s3msd.utils.io import write_versioned_json
from workload import ROOT, Workload, make_workload

TURN = {"ask": 'Caption: "{caption}" What is going on, and why?', "start": "", "max_tokens": 96}
PROMPT = {"turns": [TURN], "one_sentence": False}


def write_adapter(params: PipelineConfig, directory: Path) -> None:
    """Random weights cost as much time as trained ones."""
    vlm = VLM(params.model, 0)
    adapter = create_adapter(vlm, params.train, seed=0)
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    save_adapter(vlm, adapter, directory)


@torch.no_grad()
def measure_sampling(workload: Workload, repeat_count: int, directory: Path) -> dict[str, Any]:
    params = workload.params
    posts = workload.posts
    adapter_directory = directory / "adapter"
    write_adapter(params, adapter_directory)
    recipe = tuned.Recipe(workload)
    recipe.model = PeftModel.from_pretrained(recipe.model, adapter_directory).merge_and_unload()
    vlm = load_model(params.model, params.compute.feature_cache_gb, adapter_directory)
    vlm.features.directory = directory
    for post in posts:
        recipe.encode_image(post.picture)
        vlm.features(post.picture, post.digest)

    turn = params.prompt.turns[0]
    encoder = ChatEncoder(vlm, params.prompt)
    generator = ResponseGenerator(vlm, encoder, params.bootstrap, seed=0)
    generator.suppressed[encoder.end_token] = True
    limits = [math.ceil(turn.max_tokens * (index + 1) / len(posts)) for index in range(len(posts))]

    def sample_with_generate() -> list[str]:
        steps = count(1)
        step_limits = torch.tensor(limits, device=vlm.device)
        _, replies = recipe.generate_replies(
            posts,
            do_sample=True,
            temperature=params.bootstrap.temperature,
            top_k=params.bootstrap.top_k,
            suppress_tokens=[encoder.end_token],
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: next(steps) >= step_limits]),
        )
        return replies

    @torch.inference_mode()
    def sample_with_fast_path() -> list[str]:
        requests = [
            generator.create_request(post, Response(post.id, 0, 0, (), 0, 0)) for post in posts
        ]
        turns = [turn.model_copy(update={"max_tokens": limit}) for limit in limits]
        state = generator.create_decode_state(requests)
        generator.generate_replies(state, requests, turns, params.bootstrap)
        return [request.response.explanation for request in requests]

    samplers = {"generate": sample_with_generate, "ours": sample_with_fast_path}
    seconds = {name: list[float]() for name in samplers}
    replies = {}
    for name in [*samplers] * repeat_count:
        start = time.perf_counter()
        replies[name] = [reply.strip() for reply in samplers[name]()]
        seconds[name].append(time.perf_counter() - start)
    lengths = {
        name: [len(encoder.encode_text(text)) for text in replies[name]] for name in samplers
    }
    return {
        "speedup": median(seconds["generate"]) / median(seconds["ours"]),
        "seconds": seconds,
        "posts": len(posts),
        "same_replies": sum(map(str.__eq__, *replies.values())),
        "tokens": {name: [min(row), *quantiles(row), max(row)] for name, row in lengths.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--posts", type=int, default=40, help="in the one batch")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, default=ROOT / "results/bench-replies.json")
    parser.add_argument("--precision", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        workload = make_workload(
            args.posts, Path(directory), prompt=PROMPT, model={"precision": args.precision}
        )
        result = measure_sampling(workload, args.repeats, Path(directory))
    model = workload.params.model
    metadata = {
        "hardware": hardware.get_hardware_info(model.precision),
        "model": model.model_dump(),
    }
    write_versioned_json(args.output, "bench", result | metadata)
    print(f"Speedup: {result['speedup']:.2f}. Wrote {args.output}.")


if __name__ == "__main__":
    main()
