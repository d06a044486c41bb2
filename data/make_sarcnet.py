"""Convert the SarcNet download to a table of its English posts: `make_sarcnet.py DOWNLOAD`.

Its authors collected posts by hashtag, so URLs, trailing hashtags and words that name the label
would leak the label. They are removed.
"""

import argparse
import re
from pathlib import Path

import pandas as pd

from s3msd.utils.images import load_image

SPLIT_FILES = {"train": "SarcNetTrain.csv", "valid": "SarcNetVal.csv", "test": "SarcNetTest.csv"}
CHINESE_PATTERN = "[\u4e00-\u9fff]"
URL_PATTERN = r"http[^\s#]*"
"""Most URLs in SarcNet lack their colon and slashes."""
LABEL_WORD_PATTERN = r"#?\w*(?:sarcas|irony|ironi|satir)\w*"
TRAILING_HASHTAGS_PATTERN = r"(?:#\w+[^\w#]*)+$"
MAX_IMAGE_SIZE = 384
"""In pixels. The copy of SarcNet used for the published results has no larger image."""


def clean_caption(caption: str) -> str:
    for pattern in (URL_PATTERN, TRAILING_HASHTAGS_PATTERN, LABEL_WORD_PATTERN):
        caption = re.sub(pattern, " ", caption, flags=re.IGNORECASE)
    return " ".join(caption.split())


def load_english_posts(download_directory: Path) -> pd.DataFrame:
    """Return the English posts. `true choices` has the image-only and caption-only labels."""
    rows = pd.concat(
        pd.read_csv(download_directory / name, encoding="gb18030", keep_default_na=False).assign(
            split=split
        )
        for split, name in SPLIT_FILES.items()
    )
    rows = rows[~rows["Text"].str.contains(CHINESE_PATTERN)]
    image_labels, caption_labels = (
        rows[column].map({0: "sincere", 1: "sarcastic"}) for column in ("Image_label", "Text_label")
    )
    return pd.DataFrame(
        {
            "id": rows["Imagepath"].map(lambda name: Path(name).stem),
            "split": rows["split"],
            "image": "Image/" + rows["Imagepath"],
            "text": rows["Text"].map(clean_caption),
            "label": rows["Multi_label"],
            "true choices": image_labels + " | " + caption_labels,
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "download", type=Path, help="the directory with SarcNetTrain.csv and Image/"
    )
    download_directory = parser.parse_args().download
    output_directory = Path(__file__).parent / "sarcnet_english"
    required_names = (*SPLIT_FILES.values(), "Image")
    if missing := [name for name in required_names if not (download_directory / name).exists()]:
        parser.error(
            f"{download_directory} has no {missing[0]}. See https://github.com/yuetanbupt/SarcNet."
        )
    posts = load_english_posts(download_directory)
    source_paths = list(posts["image"])
    posts["image"] = posts["id"].map("images/{}.png".format)
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    for source_path, output_path in zip(source_paths, posts["image"], strict=True):
        image = load_image(download_directory / source_path)
        image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
        image.save(output_directory / output_path, compress_level=1)
    posts.to_csv(output_directory / "posts.csv", index=False)
    print(f"Wrote {len(posts):,} posts to {output_directory / 'posts.csv'}.")


if __name__ == "__main__":
    main()
