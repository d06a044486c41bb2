"""The `s3msd` command. Each subcommand imports lazily, so that `--help` is fast."""

import argparse
import gc
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import s3msd
from s3msd.data.columns import COLUMN_ALIASES
from s3msd.utils.errors import InputError

MAX_LISTED_ROWS = 20


def run_check(args: argparse.Namespace) -> int:
    from s3msd.data.loading import collect_warnings, format_dataset_summary, load_dataset

    with tempfile.TemporaryDirectory() as temporary_path:
        dataset = load_dataset(args.path, Path(temporary_path), *_get_loading_options(args))
    # A generated or embedded image exists only in the temporary directory.
    image_paths = [
        None if temporary_path in post.picture else Path(post.picture).resolve()
        for post in dataset.posts
    ]
    if args.json:
        rows = [
            {"id": post.id, "split": post.split, "text": post.text, "label": post.label}
            | {"picture": image_path and str(image_path)}
            for post, image_path in zip(dataset.posts, image_paths, strict=True)
        ]
        print(json.dumps({"rows": rows, "skipped": [row._asdict() for row in dataset.skipped]}))
    else:
        print("\n".join(format_dataset_summary(dataset)))
        print(f"{len(dataset.posts)} rows usable, {len(dataset.skipped)} skipped")
        for row in dataset.skipped[:MAX_LISTED_ROWS]:
            print(f"  {row.reason}")
        if unlisted := dataset.skipped[MAX_LISTED_ROWS:]:
            print(f"  and {len(unlisted)} more, which --json lists")
    for warning in collect_warnings(dataset):
        print(warning, file=sys.stderr)
    if len({post.label for post in dataset.posts if post.split in ("train", None)} - {None}) == 1:
        print("The training rows have one class only; detection needs both.", file=sys.stderr)
    if unlabeled_count := sum(post.label is None for post in dataset.posts):
        print(
            f"{unlabeled_count} rows have no label, and a run would skip them.",
            file=sys.stderr,
        )
    if not dataset.posts:
        cause = dataset.skipped[0].reason if dataset.skipped else "It has only a header."
        print(f"No row of {args.path} is usable. {cause}", file=sys.stderr)
    return 0 if dataset.posts else 1


def run_predict(args: argparse.Namespace) -> int:
    provided = {
        name for name in ("data", "output", "image", "text") if getattr(args, name) is not None
    }
    if provided == {"data", "output"}:
        return _predict_table(args)
    if provided == {"image", "text"}:
        return _predict_post(args)
    raise InputError("Pass either DATA and -o OUT.csv, or --image and --text.")


def _predict_table(args: argparse.Namespace) -> int:
    from s3msd.predict_table import predict_table

    model = s3msd.load(args.model, args.batch)
    table = predict_table(model, args.data, args.output, *_get_loading_options(args))
    prediction_count = table["prediction"].notna().sum()
    print(f"Answered {prediction_count} of {len(table)} rows in {args.output}.")
    return 0 if prediction_count else 1


def _predict_post(args: argparse.Namespace) -> int:
    prediction = s3msd.load(args.model).predict(args.image, args.text)
    print(f"prediction: {prediction.label} ({('no', 'yes')[prediction.label]})")
    print(f"probability: {prediction.probability:.4f}\nexplanation: {prediction.explanation}")
    if prediction.note:
        print(f"note: {prediction.note}")
    return 0


def run_score(args: argparse.Namespace) -> int:
    from s3msd.evaluation.external_predictions import read_labeled_predictions
    from s3msd.evaluation.metrics import METRICS, compute_metrics

    table = read_labeled_predictions(args.file, args.split)
    metrics = {
        name: round(value, 2)
        for name, value in compute_metrics(table["label"], table["prediction"]).items()
    }
    if missing_count := table["prediction"].isna().sum():
        print(f"{missing_count} rows have no prediction, and count as incorrect.", file=sys.stderr)
    if table["label"].nunique() == 1:
        print("Every row has the same label, and macro scores need both classes.", file=sys.stderr)
        metrics = {"accuracy": metrics["accuracy"]}
    if args.json:
        print(json.dumps({name: metrics.get(name) for name in METRICS}))
    else:
        for name, value in metrics.items():
            print(f"{'macro ' * (name in METRICS[1:])}{name.replace('_', ' ')}: {value:.2f}")
    return 0


def run_demo(args: argparse.Namespace) -> int:
    from s3msd.demo import run_demo

    run_demo(args.model, args.port)
    return 0


def run_init(args: argparse.Namespace) -> int:
    from s3msd.pipeline import scaffold

    scaffold.init_project(args.directory)
    return 0


def run_study(args: argparse.Namespace) -> int:
    from s3msd.evaluation.study import count_votes

    result = count_votes(args.directory, args.files)
    print(json.dumps(result, indent=2))
    if result["unsettled"]:
        print(f"Send {args.directory / 'consensus.html'} back to the raters.", file=sys.stderr)
    return 0


def _get_loading_options(
    args: argparse.Namespace,
) -> tuple[dict[str, str], str | None, dict[str, list[str]], str | None]:
    labels = {
        class_name: [value for key, value in args.label if key == class_name]
        for class_name in ("yes", "no")
    }
    return dict(args.column), args.encoding, labels, args.pictures


def _parse_label(argument: str) -> tuple[str, str]:
    class_name, _, value = argument.partition("=")
    if class_name not in ("yes", "no") or not value:
        raise argparse.ArgumentTypeError("expected yes=VALUE or no=VALUE, once for each value")
    return class_name, value


def _parse_path(argument: str) -> Path:
    return Path(os.path.expanduser(argument))


def _parse_column(argument: str) -> tuple[str, str]:
    role, _, name = argument.partition("=")
    if role not in COLUMN_ALIASES or not name:
        raise argparse.ArgumentTypeError(
            f"expected ROLE=NAME; the roles are {', '.join(COLUMN_ALIASES)}"
        )
    return role, name


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="s3msd", description="Multimodal sarcasm detection.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    data_help = "a table, a dataset directory, or a Hugging Face name"
    model_help = "an exported model, such as models/scenes, or its name on the Hugging Face Hub"

    def add_command(
        name: str, run: Callable[[argparse.Namespace], int], help_text: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=help_text, description=help_text)
        command.set_defaults(run=run)
        if name in ("check", "predict"):
            help_text = "map a label value to a class, such as yes=mild"
            repeatable: dict[str, Any] = {"action": "append", "default": []}
            command.add_argument(
                "--label", type=_parse_label, metavar="yes|no=VALUE", help=help_text, **repeatable
            )
            help_text = "map a role to a column, such as text=body"
            command.add_argument(
                "--column", type=_parse_column, metavar="ROLE=NAME", help=help_text, **repeatable
            )
            command.add_argument("--encoding", help="the table's encoding, such as cp1251")
            command.add_argument("--pictures", metavar="DIR", help="the image directory")
        return command

    add_command("init", run_init, "create a new project").add_argument(
        "directory", type=_parse_path
    )

    command = add_command("check", run_check, "load a dataset, and list its invalid rows")
    command.add_argument("path", help=data_help)
    command.add_argument("--json", action="store_true", help="print every row as one JSON object")

    command = add_command("predict", run_predict, "classify one post, or every row of a table")
    command.add_argument("model", help=model_help)
    command.add_argument("data", nargs="?", help=data_help)
    command.add_argument(
        "-o",
        "--output",
        type=_parse_path,
        help="for DATA's predictions: a .csv, .xlsx or .jsonl file",
    )
    command.add_argument("--batch", type=int, help="batch size; a smaller one needs less memory")
    command.add_argument("--image", help="the image file of one post")
    command.add_argument("--text", help="its caption")

    command = add_command("demo", run_demo, "serve a demo page on localhost")
    command.add_argument("model", help=model_help)
    command.add_argument("--port", type=int, help="by default, the first free port from 7860")

    command = add_command("score", run_score, "score a table with `label` and `prediction` columns")
    command.add_argument("file", type=_parse_path)
    command.add_argument("--json", action="store_true", help="print accuracy and the macro scores")
    command.add_argument("--split", help="the split to score; the default is test")

    command = add_command("study", run_study, "count the raters' votes in a human study")
    command.add_argument(
        "directory", type=_parse_path, help="the directory with the study's key.json"
    )
    command.add_argument(
        "files", type=_parse_path, nargs="+", help="the files that the raters saved"
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    gc.set_threshold(20_000)  # The default threshold slows the imports by seconds.
    try:
        return int(args.run(args))
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Rerun the command to resume predicting a table.", file=sys.stderr)
        return 130
