"""Papermill's output notebook, and the cells that fingerprints exclude."""

import ast
import subprocess
import sys
from pathlib import Path

import nbformat

from s3msd.pipeline.fingerprints import STAGE_PARAMETERS, parse_notebook
from support.factories import ROOT


def test_execute_notebook_keeps_valid_output_on_full_disk():
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    cells = [nbformat.v4.new_code_cell(source) for source in ("1", "'x' * 500_000")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "in.ipynb")
    script = """
import pathlib, resource
from s3msd.pipeline.executor import execute_notebook
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
execute_notebook(pathlib.Path("in.ipynb"), pathlib.Path("out.ipynb"), {})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "File too large" in result.stderr
    assert nbformat.read("out.ipynb", as_version=4).cells[0].outputs[0].data["text/plain"] == "1"


def test_notebook_code_is_independent_of_display_cells():
    for path in ROOT.glob("notebooks/**/*.ipynb"):
        code = f"{' = '.join(STAGE_PARAMETERS)} = 0\n{ast.unparse(parse_notebook(path))}"
        Path(f"{path.stem}.py").write_text(code)
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "."]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "render_table" not in Path("03_perturb.py").read_text()
