"""The strings that are hashed into seeds and stored files keep the values of release 0.3.0."""

import json
from pathlib import Path

from s3msd.data.deduplication import write_trained_on
from s3msd.data.preparation import assign_splits, sample_per_class, subsample_split
from s3msd.generation.choices import sample_choices
from s3msd.guards import sample_answers
from s3msd.records import ChoiceCombination, Post, Response, sample_validation_posts
from support.factories import build_config, make_response, write_image


def build_posts(split):
    return [Post(str(index), split, "", index % 2, "", f"hash{index}") for index in range(20)]


def join_ids(posts):
    return " ".join(post.id for post in posts)


def test_split_assignment_is_stable():
    posts = assign_splits(build_posts(None), held_out=0.2, seed=0)
    assert join_ids(post for post in posts if post.split == "test") == "1 9 10 16"


def test_post_sampling_is_stable():
    posts = build_posts("valid")
    assert join_ids(subsample_split(posts, "valid", 6, seed=0)) == "3 5 6 10 16 17"
    assert join_ids(sample_per_class(posts, 3, seed=0)) == "0 5 10 7 12 17"
    assert join_ids(sample_validation_posts(posts, 6)) == "12 6 14 3 15 19"


def test_answer_sampling_is_stable():
    guards = build_config(guards={"centre": False}).guards
    responses = [make_response(str(index), 0) for index in range(20)]
    sampled = sample_answers(responses, 0.5, guards, 0)
    assert "".join(str(response.answer) for response in sampled) == "01101010001011110111"

    options = (ChoiceCombination(("No.",), 0, -1), ChoiceCombination(("Yes.",), 1, -1))
    responses = [Response(str(index), 1, 0, ("No.",), 0, 0, (), options) for index in range(20)]
    sampled = sample_choices(responses, guards, 0, 1)
    assert "".join(str(response.answer) for response in sampled) == "11010001011010001010"


def test_trained_on_keys_are_stable():
    image_path = str(write_image("image.png"))
    posts = [
        Post("1" * 18, "train", "a caption with five words", 1, image_path, "hash"),
        Post("2", "train", "short caption", 0, image_path, "hash"),
    ]
    write_trained_on(Path("model"), posts, None)
    assert json.loads(Path("model/trained-on.json").read_text())["keys"] == [
        "15f78390e22c7a6194b0a72df65e3905",
        "d819cec68f37f1ba5a8eea825cc7bc79",
        "dc162b8d7051d4e2d730fbba80a14387",
        "e89c3854508412f88f0baf9c6cebd63c",
    ]
