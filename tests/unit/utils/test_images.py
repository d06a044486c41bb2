import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from s3msd.data.loading import load_dataset
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image, validate_image
from support.factories import LFS_POINTER, write_image

RED = Image.new("RGB", (20, 20), (200, 0, 0))
LARGE_METADATA = PngImagePlugin.PngInfo()
LARGE_METADATA.add_itxt("XML:com.adobe.xmp", "a layer " * 300_000, zip=True)


@pytest.mark.parametrize(
    ("image", "format_", "options", "color"),
    [
        (RED, "PNG", {}, (200, 0, 0)),
        (RED, "GIF", {}, (200, 0, 0)),
        (RED, "WEBP", {}, (200, 0, 0)),
        (RED.quantize(), "PNG", {}, (200, 0, 0)),
        (RED.convert("CMYK"), "JPEG", {}, (200, 0, 0)),
        (Image.new("L", (20, 20), 90), "JPEG", {}, (90, 90, 90)),
        (Image.new("I;16", (20, 20), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16", (20, 20), 90 * 257), "PNG", {"transparency": 0}, (90, 90, 90)),
        (Image.new("I;16", (20, 20), 300), "PNG", {"transparency": 300}, (255, 255, 255)),
        (Image.new("I", (20, 20), 90), "TIFF", {}, (90, 90, 90)),
        (Image.new("F", (20, 20), 90 / 255), "TIFF", {}, (90, 90, 90)),
        (RED, "PNG", {"pnginfo": LARGE_METADATA}, (200, 0, 0)),
        (Image.new("RGBA", (20, 20), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("LA", (20, 20), (0, 128)), "PNG", {}, (127, 127, 127)),
        (RED.quantize(), "GIF", {"transparency": 0}, (255, 255, 255)),
    ],
)
def test_load_image_converts_any_format_to_rgb(image, format_, options, color):
    image.save("a.JPG", format_, **options)
    assert validate_image(Path("a.JPG")) == 1
    assert load_image("a.JPG").getpixel((9, 9)) == pytest.approx(color, abs=3)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format_", ["JPEG", "PNG", "TIFF"])
def test_load_dataset_applies_exif_to_boxes(orientation, format_):
    image = Image.new("RGB", (200, 100))
    exif = Image.Exif()
    image.paste("white", (20, 20, 60, 50))
    exif[0x0112] = orientation
    image.save("a.jpg", format_, exif=exif)
    boxes = [{"label": "patch", "box": [0.1, 0.2, 0.3, 0.5]}]
    Path("p.json").write_text(json.dumps([{"image": "a.jpg", "text": "", "boxes": boxes}]))

    (post,) = load_dataset("p.json", Path("cache")).posts
    upright = load_image(post.picture)
    assert upright.size == ((100, 200) if orientation > 4 else (200, 100))
    bright_box = Image.fromarray(np.array(upright)[..., 0] > 128).getbbox()
    assert np.divide(bright_box, upright.size * 2) == pytest.approx(post.objects[0].box, abs=0.011)


def test_load_image_ignores_malformed_exif_tag():
    # Two entries: the orientation, and a resolution of type ASCII instead of RATIONAL.
    entries = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.new("RGB", (200, 100)).save("a.jpg", exif=exif)
    assert load_image("a.jpg").size == (100, 200)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.gif"])
@pytest.mark.parametrize(("fraction", "cause"), [(0, "empty"), (0.8, "truncated|not readable")])
def test_validate_image_rejects_truncated_file(name, fraction, cause):
    path = write_image(name, size=(300, 300))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is ({cause})"):
        validate_image(path)


def test_validate_image_rejects_html():
    Path("a.jpg").write_text("<html>404</html>")
    with pytest.raises(InputError, match="not readable"):
        validate_image(Path("a.jpg"))


@pytest.mark.parametrize("side", [12_000, 20_000])
def test_validate_image_enforces_pixel_limit(side):
    Image.new("1", (side, side)).save("a.png")
    with pytest.raises(InputError, match="120 megapixels"):
        validate_image(Path("a.png"))


def save_fade_in(path, seed):
    """Save an animation, and return its last frame, the only one with full contrast."""
    last = Image.open(write_image("frame.png", seed)).convert("L")
    frames = [last.point(lambda value, step=step: value * step // 3) for step in range(4)]
    frames[0].save(path, save_all=True, append_images=frames[1:], lossless=True)
    return last


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_load_image_selects_frame_with_content(suffix):
    expected = save_fade_in(f"a.{suffix}", seed=0)
    assert np.array_equal(load_image(f"a.{suffix}").convert("L"), expected)


def test_load_image_reads_first_page_of_tiff():
    RED.save("a.tiff", save_all=True, append_images=[Image.open(write_image("b.png"))])
    assert np.array_equal(load_image("a.tiff"), RED)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.parametrize("mode", ["I;16", "RGBA"])
def test_load_image_bounds_peak_memory(mode):
    Image.new(mode, (6000, 6000)).save("a.png", compress_level=1)
    script = """
from s3msd.utils.images import load_image
load_image("a.png")
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", script]))
    assert peak_bytes / 6000**2 < 14


@pytest.mark.parametrize("name", ["a.jpg", "posts.csv", "posts.parquet"])
def test_lfs_pointer_error_names_git_lfs_pull(name):
    Path(name).write_text(LFS_POINTER)
    with pytest.raises(InputError, match=f"{name} .*`git lfs pull`"):
        validate_image(Path(name)) if name == "a.jpg" else load_dataset(name, Path("cache"))
