"""Generate responses for any number of posts, in batches that are sharded and cached."""

from collections.abc import Iterable
from dataclasses import asdict
from itertools import batched, product
from pathlib import Path

from s3msd.config.settings import BootstrapConfig, PromptConfig
from s3msd.generation.generator import ResponseGenerator
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.vlm import VLM
from s3msd.records import RESPONSE_LIST, Post, Response, sort_by_image
from s3msd.utils import distributed
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import CACHE_DIRECTORY, read_json, write_json
from s3msd.utils.progress import create_progress_bar

CODE_HASH = hash_module_with_imports(__name__)


def generate_responses(
    vlm: VLM,
    prompt: PromptConfig,
    posts: list[Post],
    batch_size: int,
    iteration: int = 0,
    sampling: BootstrapConfig | None = None,
    seed: int = 0,
    description: str | None = "Answering",
    cache_directory: Path = CACHE_DIRECTORY / "responses",
    history: Iterable[Response] = (),
) -> list[Response]:
    """Return this rank's responses in the order of `posts`, for `merge_rank_responses`.

    Explanations follow `sampling`, and answers are greedy. Replies to `fixed` turns are reused from
    `history`. Each batch is cached by a hash of its inputs, so that an interrupted run resumes.
    """
    fixed_count = sum(turn.fixed for turn in prompt.turns)
    previous_responses = {response.id: response for response in history}

    def init_response(post: Post, sample: int) -> Response:
        previous = previous_responses.get(post.id, Response(post.id, 0, 0, (), 0, 0))
        truncated = tuple(turn for turn in previous.cut if turn < fixed_count)
        return Response(post.id, iteration, sample, previous.replies[:fixed_count], 0, 0, truncated)

    samples = range(sampling.samples if sampling else 1)
    pairs = product(_sort_for_batching(posts, prompt), samples)
    requests = [(post, init_response(post, sample)) for post, sample in pairs]
    local_batches = distributed.get_rank_shard(list(batched(requests, batch_size)))
    sampling_key = None  # If no reply is sampled, all seeds share the cache.
    if sampling and fixed_count < len(prompt.generated_turns):
        sampling_key = (sampling.temperature, sampling.top_k, seed)
    run_hash = hash_values(vlm.identity, CODE_HASH, prompt, sampling_key, iteration)

    generator = ResponseGenerator(vlm, ChatEncoder(vlm, prompt), sampling, seed)
    responses: dict[tuple[str, int], Response] = {}
    with create_progress_bar(description, sum(map(len, local_batches))) as progress_bar:
        for batch in local_batches:
            inputs = [(post.text, post.input_hash, response) for post, response in batch]
            path = cache_directory / run_hash / f"{hash_values(inputs)}.json"
            if not path.exists():
                write_json(path, list(map(asdict, generator.generate_batch(list(batch)))))
            for response in RESPONSE_LIST.validate_python(read_json(path)):
                responses[response.id, response.sample] = response
            progress_bar.update(len(batch))
    keys = product([post.id for post in posts], samples)
    return [responses[key] for key in keys if key in responses]


def merge_rank_responses(
    responses: list[Response], posts: list[Post], sample_count: int = 1
) -> list[Response]:
    """Sort the responses of all ranks like `posts`, and check that each occurs exactly once."""
    expected_keys = list(product([post.id for post in posts], range(sample_count)))
    by_key = {(response.id, response.sample): response for response in responses}
    if len(responses) != len(expected_keys) or by_key.keys() != set(expected_keys):
        raise RuntimeError(
            f"{len(responses)} responses do not match {len(expected_keys)} requests."
        )
    return [by_key[key] for key in expected_keys]


def _sort_for_batching(posts: list[Post], prompt: PromptConfig) -> list[Post]:
    """Order `posts` so that a batch shares prompt prefixes, or else needs little padding."""
    has_shared_images = len({post.digest for post in posts}) < 0.75 * len(posts)
    if has_shared_images and prompt.turns and "{caption}" not in prompt.turns[0].ask:
        return sort_by_image(posts)
    return sorted(posts, key=lambda post: len(post.text.encode()))
