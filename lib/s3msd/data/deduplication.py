"""Detect duplicate posts: those with the same image, long caption or globally unique id.

Splits, overlap checks, `data.avoid`, references, warm starts and confidence intervals all use it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path

import imagehash
import numpy as np
import regex
from numpy.typing import NDArray
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet

from s3msd.records import Post, tokenize_words
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.images import load_image
from s3msd.utils.io import read_versioned_json, write_versioned_json

MIN_CAPTION_WORDS = 4
"""Shorter captions ("thanks a lot") can be equal by chance."""
GLOBAL_ID_PATTERN = r"[\d_]{15,}"
"""A tweet id is too long to collide by chance. Shorter ids may restart at 1 in each file."""
MAX_COARSE_DISTANCE = 6
"""Hamming distance, of 64 bits. Copies are within it, but so are memes with the same template."""
MAX_NEIGHBORS = 3
"""Candidates compared per image. Without a limit, the time is quadratic in a template's memes."""
MAX_PIXEL_DIFFERENCE = 32
"""Out of 255. Resizing and JPEG change a thumbnail pixel by less, and different text by more."""
MAX_FINE_DISTANCE = 6
"""Hamming distance, of 256 bits. Used when only hashes are available, as for an exported model."""
TRAINED_ON_FILE = "trained-on.json"

Key = tuple[str, Hashable]
"""A key type and its value. The type strings are hashed into trained-on.json: never change them."""
Hashes = NDArray[np.uint64]
"""One row per image: the coarse hash, then the fine hash."""


def find_duplicates(posts: list[Post], others: list[Post]) -> dict[Post, tuple[str, Post]]:
    """Map each post that has a duplicate in `others` to the key type and that duplicate."""
    keys = _build_keys(posts + others)
    others_by_key = {
        key: other
        for other, post_keys in zip(others, keys[len(posts) :], strict=True)
        for key in post_keys
    }
    duplicates = {}
    for post, post_keys in zip(posts, keys, strict=False):
        if common_keys := [key for key in post_keys if key in others_by_key]:
            key_type, _ = common_keys[0]
            duplicates[post] = (key_type, others_by_key[common_keys[0]])
    return duplicates


def group_duplicate_posts(posts: list[Post]) -> list[int]:
    """Return a group id for each post. Direct and transitive duplicates have the same id."""
    first_indices: dict[Key, int] = {}
    pairs = (
        (index, first_indices.setdefault(key, index))
        for index, keys in enumerate(_build_keys(posts))
        for key in keys
    )
    return _label_components(len(posts), pairs)


def group_duplicate_images(posts: list[Post]) -> list[int]:
    """Return a group id for each post's image. Resized and re-encoded copies have the same id."""
    # A post from `data.avoid` may have no image file.
    files_by_hash = {
        post.digest: (post.picture, post.digest) for post in posts if Path(post.picture).is_file()
    }
    files = list(files_by_hash.values())
    pairs = _find_hash_neighbors(_hash_images(files))
    copies = ((a, b) for a, b, _ in pairs if _is_near_duplicate(files[a], files[b]))
    components = _label_components(len(files), copies)
    group_ids = dict(zip(files_by_hash, components, strict=True))
    return [group_ids.setdefault(post.digest or post.id, len(group_ids)) for post in posts]


def write_trained_on(model_directory: Path, posts: list[Post], initial_model: str | None) -> None:
    """Write irreversible hashes of `posts`, merged with those of `initial_model`."""
    keys, image_hashes = _read_trained_on(initial_model)
    keys |= {hash_values(key) for post in posts for key in _build_exact_keys(post)}
    image_hashes |= {_compute_perceptual_hash(post.picture, post.digest).hex() for post in posts}
    metadata = {"keys": sorted(keys), "pictures": sorted(image_hashes)}
    write_versioned_json(model_directory / TRAINED_ON_FILE, "trained-on", metadata)


def find_trained_posts(model_directory: str | None, posts: list[Post]) -> set[Post]:
    """Return the `posts` that the exported model was trained on."""
    if model_directory and not Path(model_directory, TRAINED_ON_FILE).exists():
        raise InputError(
            f"model.adapter: {model_directory} has no {TRAINED_ON_FILE}, so its training posts "
            "could leak into this run's evaluation. Export it again. If it was trained on none of "
            "this run's posts, set data.drop_overlap to false."
        )
    keys, image_hashes = _read_trained_on(model_directory)
    if not image_hashes:
        return set()
    buffer = bytes.fromhex("".join(sorted(image_hashes)))
    trained_hashes = np.frombuffer(buffer, "<u8").reshape(-1, 5)
    post_hashes = _hash_images([(post.picture, post.digest) for post in posts])
    pairs = _find_hash_neighbors(np.concatenate([post_hashes, trained_hashes]), len(posts))
    copies = {posts[index] for index, _, distance in pairs if distance <= MAX_FINE_DISTANCE}
    return copies | {
        post for post in posts if any(hash_values(key) in keys for key in _build_exact_keys(post))
    }


def _read_trained_on(model_directory: str | None) -> tuple[set[str], set[str]]:
    if not model_directory or not Path(model_directory, TRAINED_ON_FILE).exists():
        return set(), set()
    metadata = read_versioned_json(Path(model_directory, TRAINED_ON_FILE), "trained-on")
    return set(metadata["keys"]), set(metadata["pictures"])


def _build_keys(posts: list[Post]) -> list[list[Key]]:
    pairs = zip(posts, group_duplicate_images(posts), strict=True)
    return [[("picture", group_id), *_build_text_keys(post)] for post, group_id in pairs]


def _build_exact_keys(post: Post) -> list[Key]:
    return [("picture", post.digest), *_build_text_keys(post)]


def _build_text_keys(post: Post) -> Iterator[Key]:
    words = tokenize_words(post.text)
    if len(words) >= MIN_CAPTION_WORDS:
        yield "caption", "".join(words)
    elif words:
        yield "id and caption", " ".join([post.id, *words])
    if regex.fullmatch(GLOBAL_ID_PATTERN, post.id):
        yield "id", post.id


def _label_components(node_count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    components = DisjointSet(range(node_count))
    component_ids = dict[int, int]()
    for pair in pairs:
        components.merge(*pair)
    return [
        component_ids.setdefault(components[node], len(component_ids)) for node in range(node_count)
    ]


def _hash_images(files: Sequence[tuple[str, str]]) -> Hashes:
    buffer = b"".join(_compute_perceptual_hash(*file) for file in files)
    return np.frombuffer(buffer, "<u8").reshape(-1, 5)


@cache
def _compute_perceptual_hash(image_path: str, _digest: str) -> bytes:
    """Return both hashes. The fine one has only even frequencies, to prevent reconstruction."""
    image = load_image(image_path, 128).convert("L")
    coarse = imagehash.phash(image, 8).hash
    fine = imagehash.phash(image, 32).hash[::2, ::2]
    return np.packbits(coarse).tobytes() + np.packbits(fine).tobytes()


def _find_hash_neighbors(hashes: Hashes, start_index: int = 0) -> Iterator[tuple[int, int, int]]:
    """Yield (index, neighbor index, fine distance) for each image's nearest neighbors.

    A nonzero `start_index` searches `hashes[start_index:]` for neighbors of the rows before it.
    There are more bands than `MAX_COARSE_DISTANCE`, so neighbors are equal in at least one band.
    """
    bands = (hashes[:, :1] >> np.arange(0, 63, 9, dtype=np.uint64)) % 512
    buckets = defaultdict(list)
    for index in range(start_index, len(hashes)):
        for band in enumerate(bands[index].tolist()):
            buckets[band].append(index)
    bucket_arrays = {band: np.array(indices) for band, indices in buckets.items()}
    coarse_hashes = hashes[:, 0].copy()
    for index in range(start_index or len(hashes)):
        candidates = [
            bucket_arrays[band]
            for band in enumerate(bands[index].tolist())
            if band in bucket_arrays
        ]
        neighbors = np.concatenate([*candidates, [index]])
        distances = np.bitwise_count(coarse_hashes[neighbors] ^ coarse_hashes[index])
        neighbors = np.unique(neighbors[distances <= MAX_COARSE_DISTANCE])
        neighbors = neighbors[neighbors != index]
        distances = np.bitwise_count(hashes[neighbors, 1:] ^ hashes[index, 1:]).sum(axis=1)
        for nearest in distances.argsort(kind="stable")[:MAX_NEIGHBORS]:
            yield index, int(neighbors[nearest]), int(distances[nearest])


@cache
def _is_near_duplicate(first: tuple[str, str], second: tuple[str, str]) -> bool:
    """Compare pixels at a quarter of the smaller image's size, which removes JPEG artifacts."""
    images = _load_thumbnail(*first), _load_thumbnail(*second)
    size = [
        max(min(sides) // 4, 8) for sides in zip(*(image.size for image in images), strict=True)
    ]
    a, b = (np.asarray(image.resize(size, Image.Resampling.BICUBIC), int) for image in images)
    tolerances = MAX_PIXEL_DIFFERENCE * np.array([1, 2, 2])  # JPEG blurs chroma more than luma.
    return bool((abs(a - b) <= tolerances).all())


@lru_cache(maxsize=64)
def _load_thumbnail(image_path: str, _digest: str) -> Image.Image:
    image = load_image(image_path, 512)
    image.thumbnail((512, 512))
    return image.convert("YCbCr")
