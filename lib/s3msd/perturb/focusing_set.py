"""Section 2.3: build the dispreferred image of Eq. 7, by adding noise to a key object.

This module selects the object. `add_noise` is in `hide.py`.
"""

import random
from dataclasses import replace
from pathlib import Path

from s3msd.config.settings import FocusConfig, ModelConfig, Settings
from s3msd.losses import has_perturbed_view
from s3msd.model.backbones import detect_backbone
from s3msd.perturb.detection import detect_objects
from s3msd.perturb.hide import PerturbationInputs, get_perturbation
from s3msd.records import DetectedObject, Post
from s3msd.training_sets import Example, PerturbedImage
from s3msd.utils import hub
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed, hash_file
from s3msd.utils.images import hash_pixels, load_image, save_image
from s3msd.utils.io import CACHE_DIRECTORY
from s3msd.utils.progress import log_status


def perturb(
    posts: list[Post],
    settings: Settings,
    iteration: int,
    examples: list[Example],
    seed: int = 0,
    folder: Path = CACHE_DIRECTORY / "noised",
) -> list[Example]:
    """Build the self-focusing set: perturb each ambiguous example's image, if a loss reads it.

    A method without explanations has no ambiguous examples, so all its images are perturbed.
    """
    if not has_perturbed_view(settings):
        return examples
    validate_boxes(posts, settings)
    ids = {example.right.id for example in examples if example.wrong or not settings.explains}
    selected = [post for post in posts if post.id in ids]
    iteration_seed = derive_seed(seed, iteration)
    perturbed = perturb_images(
        selected, posts, settings.focus, settings.model, iteration_seed, folder, code=settings.code
    )
    subset = "ambiguous" if settings.explains else "training"
    log_status(f"Perturbed the images of {len(perturbed)} of the {len(selected)} {subset} posts.")
    return [replace(example, noised=perturbed.get(example.right.id)) for example in examples]


def sample_key_object(
    objects: tuple[DetectedObject, ...], caption: str, entities: str, seed: int
) -> tuple[DetectedObject, bool]:
    """Sample from E_t ∩ E_v, or from E_v if that is empty. Return the object and `in_caption`."""
    from s3msd.perturb.entities import find_mentioned_objects  # NLTK takes seconds to import.

    mentioned = find_mentioned_objects(objects, caption, entities)
    return random.Random(seed).choice(mentioned or objects), bool(mentioned)


def perturb_images(
    selected: list[Post],
    posts: list[Post],
    focus: FocusConfig,
    model: ModelConfig,
    seed: int,
    output_directory: Path,
    on_cpu: bool = False,
    code: str | None = None,
) -> dict[str, PerturbedImage]:
    """Write a perturbed image for each `selected` post that allows one. Return them by post id."""
    backbone = detect_backbone(hub.download_model(model.name, model.revision), model.picture_size)
    transform, needs_box = get_perturbation(focus.perturbation, code)
    if needs_box:
        objects = detect_objects(selected, focus, on_cpu)
        selected = [post for post in selected if objects[post.id]]
    perturbed = {}
    for post in selected:
        # Resize first: downsampling afterwards would average out the noise.
        image = backbone.resize_image(load_image(post.picture), model.picture_size)
        target = None
        in_caption = False
        post_seed = derive_seed("object", seed, post.id)
        if needs_box:
            target, in_caption = sample_key_object(
                objects[post.id], post.text, focus.entities, post_seed
            )
            # The same image and box always get the same noise, so the features are reused.
            post_seed = derive_seed(hash_pixels(image), target.box, focus.sigma)
        box = target.box if target else (0, 0, 1, 1)
        if output := transform(PerturbationInputs(post, posts, image, box, focus.sigma, post_seed)):
            path = save_image(output, output_directory)
            perturbed[post.id] = PerturbedImage(str(path), hash_file(path), target, in_caption)
    return perturbed


def validate_boxes(posts: list[Post], settings: Settings) -> None:
    needs_box = get_perturbation(settings.focus.perturbation, settings.code).needs_box
    has_boxes = any(post.objects for post in posts)
    if needs_box and settings.focus.detector == "supplied" and not has_boxes:
        raise InputError(
            "focus.detector is `supplied`, but no training post has boxes, so self-focusing would "
            "do nothing. Set focus.detector to `local`, or add a `boxes` column."
        )
