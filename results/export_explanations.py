"""Write one method's test explanations to `results/<name>/explanations.csv`.

`make publish` omits explanations, because they may quote a post. This script masks quotations of
the caption. It cannot detect text copied from an image, so read the file before you commit it.
"""

import argparse
from difflib import SequenceMatcher
from pathlib import Path

import s3msd
from s3msd.data.table_writer import write_csv
from s3msd.records import WORD

MIN_QUOTE_WORDS = 4
PLACEHOLDER = "[quote]"
COLUMNS = ["id", "label", "prediction", "explanation"]


def mask_quotes(explanation: str, caption: str) -> str:
    """Mask each run of `MIN_QUOTE_WORDS` or more caption words, or all of a shorter caption."""
    caption_words = [word.casefold() for word in WORD.findall(caption)]
    matches = list(WORD.finditer(explanation))
    words = [match[0].casefold() for match in matches]
    matcher = SequenceMatcher(a=caption_words, b=words, autojunk=False)
    _, start, length = matcher.find_longest_match()
    if not length or length < min(MIN_QUOTE_WORDS, len(caption_words)):
        return explanation
    prefix = explanation[: matches[start].start()]
    suffix = explanation[matches[start + length - 1].end() :]
    return mask_quotes(prefix, caption) + PLACEHOLDER + mask_quotes(suffix, caption)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run, such as runs/sarcnet-loop")
    parser.add_argument("method", help="the method whose first seed is exported, such as s3")
    args = parser.parse_args()
    answers = s3msd.answers(args.run)
    rows = answers[(answers["split"] == "test") & (answers["method"] == args.method)]
    if rows.empty:
        parser.error(f"{args.run} has no test predictions of the method {args.method!r}.")
    rows = rows[rows["iteration"] == rows["iteration"].max()]  # Iteration 0 is tested too.
    explanations = list(map(mask_quotes, rows["explanation"], rows["caption"], strict=True))
    output_path = Path("results", args.run.name, "explanations.csv")
    write_csv(output_path, rows.assign(explanation=explanations)[COLUMNS])
    print(f"Wrote {len(rows)} explanations to {output_path}.")


if __name__ == "__main__":
    main()
