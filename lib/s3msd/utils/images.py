"""Load any supported image as upright RGB."""

import base64
import hashlib
import io
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence, ImageStat, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import validate_not_lfs_pointer, write_atomically

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the upright image's width and height."""
MAX_PIXELS = 120_000_000
MAX_BYTES = 200_000_000
FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
STRIP_PIXELS = 2_000_000
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Metadata can be megabytes.


def load_image(path: str | Path, min_side: int | None = None) -> Image.Image:
    """Decode an image by its content, ignoring its suffix.

    With `min_side`, a JPEG is decoded faster at reduced size, with no side below `min_side`.
    """
    return normalize_image(_decode_image(Path(path), min_side)[0])


def normalize_image(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, and convert to RGB over a white background."""
    # Converting in strips keeps the temporary arrays small.
    strip_height = max(STRIP_PIXELS // max(image.width, 1), 1)
    tops = range(0, image.height, strip_height)
    boxes = [(0, top, image.width, min(top + strip_height, image.height)) for top in tops]
    white_level = 65535.0
    if image.mode in ("I", "F"):
        maximum = max(float(np.nan_to_num(np.asarray(image.crop(box))).max()) for box in boxes)
        white_level = next(level for level in (1, 255, 65535, maximum) if maximum <= level)
    result = Image.new("RGB", image.size)
    for box in boxes:
        result.paste(_convert_to_rgb(image.crop(box), white_level), box)
    # Pillow would write the other tags back, and fail on one that is malformed.
    result.getexif()[Base.Orientation] = _get_orientation(image)
    ImageOps.exif_transpose(result, in_place=True)
    return result


def _convert_to_rgb(image: Image.Image, white_level: float) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's conversion does not rescale, so the image would be all white or all black.
        values = np.nan_to_num(np.asarray(image, float))
        values[values == image.info.get("transparency")] = white_level
        image = Image.fromarray((255 * values.clip(0) / white_level).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def select_frame(image: Image.Image) -> Image.Image:
    """Return the frame of an animation with the highest contrast, since the first is often blank.

    At most `MAX_PIXELS` are decoded. Extra frames of a JPEG or a TIFF are ignored.
    """
    if image.format not in ANIMATED_FORMATS or not getattr(image, "is_animated", False):
        return image
    frame_limit = max(MAX_PIXELS // (image.width * image.height), 1)
    frames = (frame.copy() for frame in islice(ImageSequence.Iterator(image), frame_limit))
    return max(
        frames, key=lambda frame: ImageStat.Stat(normalize_image(frame).convert("L")).stddev[0]
    )


def hash_pixels(image: Image.Image) -> str:
    """Hash the pixels, which unlike the file do not depend on the encoder or its version."""
    return hash_values(image.size, hashlib.sha256(image.tobytes()).hexdigest())


def save_image(image: Image.Image, directory: Path) -> Path:
    path = directory / f"{hash_pixels(image)}.png"
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=1)
    return path


def encode_data_url(image: Image.Image, max_side: int) -> str:
    image = image.copy()
    buffer = io.BytesIO()
    image.thumbnail((max_side, max_side))
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def validate_image(path: Path) -> int:
    """Raise unless the entire file decodes. Return its EXIF orientation, 1 for upright."""
    return _decode_image(path, 1)[1]


def apply_exif_to_box(box: Box, orientation: int) -> Box:
    """Map `box` from stored to upright coordinates."""
    left, top, right, bottom = box
    if orientation in (5, 6, 7, 8):
        left, top, right, bottom = top, left, bottom, right
    if orientation in (2, 3, 6, 7):
        left, right = 1 - right, 1 - left
    if orientation in (3, 4, 7, 8):
        top, bottom = 1 - bottom, 1 - top
    return left, top, right, bottom


def _get_orientation(image: Image.Image) -> int:
    value = image.getexif().get(Base.Orientation)
    return value if isinstance(value, int) else 1


def _decode_image(path: Path, min_side: int | None) -> tuple[Image.Image, int]:
    if not path.is_file():
        raise InputError(f"image {path.absolute()} is missing; restore it or correct its path")
    byte_count = path.stat().st_size
    if byte_count == 0:
        raise InputError(f"image {path} is empty; copy or download it again")
    size_error = InputError(
        f"image {path} is over the limit of {MAX_PIXELS // 10**6} megapixels or "
        f"{MAX_BYTES // 10**6} MB; downscale it"
    )
    if byte_count > MAX_BYTES:
        raise size_error
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            if min_side:  # A JPEG is still read to its end.
                image.draft(None, (min_side, min_side))
            orientation = _get_orientation(image)  # Loading a TIFF applies it, and removes the tag.
            image.load()
            return select_frame(image), orientation
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise size_error from None
    except UnidentifiedImageError:
        validate_not_lfs_pointer(path)
        formats = ", ".join(FORMATS)
        raise InputError(f"image {path} is not readable as any of {formats}; convert it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"image {path} is truncated or damaged ({error}); replace it") from None
