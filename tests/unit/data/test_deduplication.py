"""A copy of an image is a duplicate. The same meme template with different text is not."""

from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageFont

from s3msd.data import deduplication, preparation
from s3msd.data.loading import load_dataset
from s3msd.records import Post, filter_split
from s3msd.utils.errors import InputError
from support.factories import ROOT, write_image


def make_post(name, image, split="train", text="", **options):
    image.save(name, **options)
    return Post(name, split, text, 1, name)


def render_meme(text, seed=0):
    image = Image.open(write_image("template.png", seed, (600, 450)))
    font = ImageFont.load_default(24)
    ImageDraw.Draw(image).text((40, 390), text, "white", font, stroke_width=2, stroke_fill="black")
    return image


def test_post_computes_missing_digest():
    first, second = make_post("a.png", render_meme("one")), make_post("b.png", render_meme("two"))
    assert "" != first.input_hash != second.input_hash
    assert make_post("c.png", render_meme("one")).input_hash == first.input_hash


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [("b.jpg", (600, 450), {"quality": 50}), ("b.jpg", (240, 180), {}), ("b.webp", (900, 675), {})],
)
def test_find_overlaps_matches_resized_or_reencoded_copy(name, size, options):
    days = ["MONDAY", "FRIDAY", "WINTER", "RAINING", "MAY", "MIDNIGHT", "BROKEN"]
    memes = [make_post(f"{day}.png", render_meme(f"WHEN IT IS {day} AGAIN")) for day in days]
    copy = make_post(name, render_meme("WHEN IT IS MAY AGAIN").resize(size), "test", **options)
    assert preparation.find_leaked_posts([*memes, copy]) == {
        memes[4]: f"same picture as test post {name}"
    }


def test_group_duplicate_images_separates_solid_colors():
    posts = [
        make_post(f"{color}.png", Image.new("RGB", (64, 64), color))
        for color in ("red", "green", "white")
    ]
    assert deduplication.group_duplicate_images(posts) == [0, 1, 2]


def test_group_duplicate_images_separates_moved_drawings():
    posts = load_dataset(str(ROOT / "data/scenes"), Path("cache")).posts
    assert (
        len(set(deduplication.group_duplicate_images(posts)))
        == len({post.digest for post in posts})
        == 112
    )


def test_trained_on_includes_posts_of_initial_model():
    first = make_post("a.png", render_meme("one", 1), text="A private remark, of some length")
    drawing = Image.open(ROOT / "docs/example.png").convert("RGB")
    second = make_post("b.png", drawing)
    deduplication.write_trained_on(Path("first"), [first], None)
    deduplication.write_trained_on(Path("second"), [second], "first")
    assert "private" not in Path("second", deduplication.TRAINED_ON_FILE).read_text()

    duplicates = [
        make_post("c.png", render_meme("three", 3), "valid", "a private remark of some length!"),
        make_post("d.jpg", drawing.resize((300, 300)), "test", quality=90),
    ]
    new_posts = [
        make_post(f"{index}.png", render_meme("other words", index), None) for index in range(4, 14)
    ]
    assert deduplication.find_trained_posts("second", duplicates + new_posts) == set(duplicates)
    assert deduplication.find_trained_posts("first", duplicates + new_posts) == {duplicates[0]}
    with pytest.raises(InputError, match=r"trained on 2 of .* c\.png, d\.jpg.*data\.avoid"):
        preparation.check_warm_start_leakage(duplicates, "second")

    split_posts = preparation.assign_splits(
        [replace(post, label=index % 2) for index, post in enumerate(new_posts)], 0.2, 0
    )
    held_out = {post.id for post in split_posts if post.split != "train"}
    unsplit = [replace(post, split=None) for post in split_posts]
    resplit = preparation.assign_splits(
        unsplit, 0.2, 0, {post for post in unsplit if post.id in held_out}
    )
    assert held_out < {post.id for post in filter_split(resplit, "train")}


def test_find_trained_posts_requires_trained_on_file():
    Path("old").mkdir()
    with pytest.raises(InputError, match=r"old has no trained-on\.json"):
        deduplication.find_trained_posts("old", [make_post("a.png", render_meme("one"))])


def test_perceptual_hash_matches_earlier_releases():
    """Exports store these hashes in trained-on.json. `expected` is from imagehash 4.3.2."""
    Image.effect_mandelbrot((320, 240), (-2, -1, 1, 1.3), 20).save("fractal.png")
    expected = "e4649a8e39b867c3c569bbc666ac55b45b4a7652649592b28c6e65355a546d8965984cb2ba4ea75b"
    assert deduplication._compute_perceptual_hash("fractal.png", "").hex() == expected
