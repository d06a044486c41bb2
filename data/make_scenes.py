"""Write `scenes/scenes.csv`, the built-in dataset. `docs/data.md` explains its design."""

import csv
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# Each drawing's name, and its code point in OpenMoji.
PLEASANT = """birthday cake 1F382, ice cream 1F368, pizza 1F355, doughnut 1F369, cookie 1F36A,
strawberry 1F353, watermelon 1F349, cherries 1F352, cupcake 1F9C1, lollipop 1F36D, apple 1F34E,
grapes 1F347, pancakes 1F95E, gift 1F381, balloon 1F388, teddy bear 1F9F8, trophy 1F3C6,
gem 1F48E, party popper 1F389, rainbow 1F308, sun 1F31E, star 2B50, rose 1F339, sunflower 1F33B,
tulip 1F337, bouquet 1F490, butterfly 1F98B, puppy 1F436, kitten 1F431, rabbit 1F430, panda 1F43C,
dolphin 1F42C, chick 1F425, heart 2764, smiling face 1F60A, loving face 1F60D,
laughing face 1F604, thumbs up 1F44D, beach 1F3D6, Christmas tree 1F384"""
UNPLEASANT = """skull 1F480, spider 1F577, snake 1F40D, rat 1F400, cockroach 1FAB3, mosquito 1F99F,
fly 1FAB0, scorpion 1F982, worm 1FAB1, germ 1F9A0, bomb 1F4A3, dagger 1F5E1, knife 1F52A,
coffin 26B0, gravestone 1FAA6, syringe 1F489, tornado 1F32A, thunderstorm 26C8, rain 1F327,
fire 1F525, volcano 1F30B, rubbish bin 1F5D1, broken heart 1F494, crossbones 2620, zombie 1F9DF,
ogre 1F479, angry face 1F620, crying face 1F62D, vomiting face 1F92E, sick face 1F922,
injured face 1F915, screaming face 1F631, devil 1F47F, cigarette 1F6AC, warning sign 26A0,
blood 1FA78, thumbs down 1F44E, shark 1F988, cobweb 1F578, sad face 1F61E"""
VALIDATION_DRAWINGS = {
    "pleasant": """kite 1FA81, guitar 1F3B8, chocolate bar 1F36B, sailboat 26F5, hamburger 1F354,
pineapple 1F34D, medal 1F3C5, crown 1F451, koala 1F428, clover 1F340, carousel horse 1F3A0,
fireworks 1F386""",
    "unpleasant": """bandage 1FA79, axe 1FA93, poo 1F4A9, wilted flower 1F940, goblin 1F47A,
vampire 1F9DB, bat 1F987, biohazard sign 2623, mousetrap 1FAA4, freezing face 1F976,
crocodile 1F40A, chains 26D3""",
}
"""Less obvious drawings, for validation. They follow the 40 shuffled drawings of each valence."""
SPLIT_INDICES = [
    ("train", range(20)),
    ("valid", range(40, 48)),
    ("test", range(12)),
    ("shift", range(28, 40)),
    ("valid", range(48, 52)),
]
"""The drawing indices of each split. Only append rows: an insertion changes all later posts.

The test posts reuse training drawings. Indices 20 to 27 are too easy for an untrained model.
"""

TRAINING_ADJECTIVES = {
    "positive": ("lovely", "great", "perfect", "wonderful", "nice", "amazing"),
    "negative": ("awful", "terrible", "horrible", "bad"),
}
ADJECTIVES = {
    "train": TRAINING_ADJECTIVES,
    "valid": {"positive": ("delightful", "superb", "gorgeous"), "negative": ("nasty", "miserable")},
    "test": TRAINING_ADJECTIVES,
    "shift": {
        "positive": ("fantastic", "excellent", "beautiful", "brilliant"),
        "negative": ("dreadful", "disgusting", "ugly"),
    },
}
TEST_TEMPLATES = ("Here is something {}.", "That looks {} to me.")
TEMPLATES = {
    "train": ("This is {}.", "Today is just {}.", "How {} this is.", "It turned out {}."),
    "valid": ("Look at this {} thing.", "So that was {}."),
    "test": TEST_TEMPLATES,
    "shift": TEST_TEMPLATES,
}
CAPTION_COUNTS = {
    "pleasant": {"positive": 2, "negative": 1},
    "unpleasant": {"positive": 4, "negative": 1},
}
"""Per drawing. Half of a pair's eight posts praise the unpleasant object, and so are sarcastic."""
BIASED_PREFIXES = (("Honestly, ", "Guys, "), ("Wow, ", "Well, "))
"""Prefixes that correlate with label 0, and with label 1. Unseen drawings reverse the bias."""


def generate_posts(
    split: str, valence: str, drawing: str, rng: random.Random
) -> Iterator[tuple[object, ...]]:
    """Yield the posts of one image."""
    name, _, code_point = drawing.strip().rpartition(" ")
    box_size = rng.uniform(0.6, 0.8)
    x, y = (rng.uniform(0.04, 0.96 - box_size) for _ in "xy")
    box = [round(edge, 2) for edge in (x, y, x + box_size, y + box_size)]
    boxes = json.dumps([{"label": name, "drawing": code_point, "box": box}])
    for sentiment, caption_count in CAPTION_COUNTS[valence].items():
        label = int((valence, sentiment) == ("unpleasant", "positive"))
        candidates = [
            template.format(adjective)
            for template in TEMPLATES[split]
            for adjective in ADJECTIVES[split][sentiment]
        ]
        for caption in rng.sample(candidates, caption_count):
            if rng.random() < 1 / 3:
                prefix_label = label ^ (split in ("valid", "shift")) ^ (rng.random() < 0.15)
                caption = (
                    rng.choice(BIASED_PREFIXES[prefix_label]) + caption[0].lower() + caption[1:]
                )
            conjunction = "yet" if label else "and"
            explanation = (
                f"The picture shows the {name}, which is {valence}, {conjunction} the caption is "
                f"{sentiment}."
            )
            yield caption, label, boxes, f"{valence} | {sentiment}", explanation


def main() -> None:
    rng = random.Random(0)
    base_drawings = {"pleasant": PLEASANT.split(","), "unpleasant": UNPLEASANT.split(",")}
    drawings = {
        valence: rng.sample(names, len(names)) + VALIDATION_DRAWINGS[valence].split(",")
        for valence, names in base_drawings.items()
    }
    id_counters = defaultdict(itertools.count)
    with (Path(__file__).parent / "scenes" / "scenes.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "split", "caption", "label", "boxes", "true choices", "explanation"])
        for split, indices in SPLIT_INDICES:
            selected = [
                (valence, drawings[valence][index]) for index in indices for valence in drawings
            ]
            rows = [
                row
                for valence, drawing in selected
                for row in generate_posts(split, valence, drawing, rng)
            ]
            rng.shuffle(rows)
            writer.writerows(
                (f"{split}-{next(id_counters[split]):03}", split, *row) for row in rows
            )


if __name__ == "__main__":
    main()
