"""Metrics, stored files, and escaping in notebooks and spreadsheets."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from s3msd.data.table_writer import write_csv
from s3msd.evaluation.metrics import compute_metrics
from s3msd.evaluation.visualization import render_table
from s3msd.records import Post
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_jsonl, write_jsonl
from support.factories import import_notebook_definitions


def test_compute_metrics_matches_known_values():
    # "Yes" has precision 2/3 and recall 1/2; "no" has precision 1/3 and recall 1/2.
    expected = {"accuracy": 50, "precision": 50, "recall": 50, "f1": 100 * (4 / 7 + 2 / 5) / 2}
    positive = {"positive_precision": 200 / 3, "positive_recall": 50, "positive_f1": 400 / 7}
    assert compute_metrics([1, 1, 1, 1, 0, 0], [1, 1, 0, 0, 0, 1]) == pytest.approx(
        expected | positive
    )
    assert list(compute_metrics([0, 1], [0, 0]).values()) == pytest.approx(
        [50, 25, 50, 100 / 3, 0, 0, 0]
    )
    assert list(compute_metrics([0, 0, 1], [0, None, 1]).values())[:3] == pytest.approx(
        [200 / 3, 100, 75]
    )


def test_text_baseline_learns_predictive_word():
    captions = ["plain", "yeah right"]
    posts = [Post(str(index), "x", captions[index % 2], index % 2, "") for index in range(12)]
    table, _ = import_notebook_definitions("06_gather").run_text_baseline(
        posts[:6], posts[6:8], posts[8:]
    )
    assert table["prediction"].tolist() == [0, 1, 0, 1]


def test_render_table_escapes_html():
    markup = render_table([{"caption": "<script>alert(1)</script> & <image>"}]).data
    assert "&lt;script&gt;alert(1)&lt;/script&gt; &amp; &lt;image&gt;" in markup


def test_write_csv_escapes_formulas():
    write_csv(Path("t.csv"), pd.DataFrame({"id": ["=1+1", "@me", "007"], "n": [-1, 2, 3]}))
    rows = list(csv.reader(Path("t.csv").read_text().splitlines()))
    assert rows[1:] == [["'=1+1", "-1"], ["'@me", "2"], ["007", "3"]]


def test_write_jsonl_is_atomic_on_full_disk():
    write_jsonl(Path("out/r.jsonl"), "posts", [{"n": 1}])
    script = """
import pathlib, resource
from s3msd.utils.io import write_jsonl
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
write_jsonl(pathlib.Path("out/r.jsonl"), "posts", [{"n": 2}] * 5000)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "OSError" in process.stderr
    assert list(Path("out").iterdir()) == [Path("out/r.jsonl")]
    assert list(read_jsonl(Path("out/r.jsonl"), "posts")) == [{"n": 1}]


def test_read_jsonl_rejects_newer_version():
    Path("r.jsonl").write_text(json.dumps({"format": "s3msd.posts", "version": 99}))
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        list(read_jsonl(Path("r.jsonl"), "posts"))
