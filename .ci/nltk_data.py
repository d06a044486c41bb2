"""Install NLTK's tagger and WordNet: from NLTK's host, or else from conda-forge's copy."""

import json
import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path

from s3msd.perturb.entities import require_nltk_data
from s3msd.utils.errors import InputError

NLTK_DIRECTORY = Path.home() / "nltk_data"
TAGGER = "averaged_perceptron_tagger"


def install_from_conda_forge() -> None:
    with tempfile.TemporaryDirectory() as temporary_path:
        create_command = [
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "--no-deps",
            "-c",
            "conda-forge",
        ]
        subprocess.run(
            [*create_command, "--prefix", f"{temporary_path}/env", "nltk_data"], check=True
        )
        source = Path(temporary_path, "env/lib/nltk_data")
        # Copy the contents, since NLTK rejects hard-linked files.
        wordnet = "corpora/wordnet"
        shutil.copytree(
            source / wordnet,
            NLTK_DIRECTORY / wordnet,
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
        # conda-forge ships the tagger as a pickle, but NLTK reads three JSON files.
        weights, words, tags = pickle.loads(
            (source / f"taggers/{TAGGER}/{TAGGER}.pickle").read_bytes()
        )
    tagger_directory = NLTK_DIRECTORY / f"taggers/{TAGGER}_eng"
    tagger_directory.mkdir(parents=True, exist_ok=True)
    for name, part in {"weights": weights, "tagdict": words, "classes": sorted(tags)}.items():
        (tagger_directory / f"{TAGGER}_eng.{name}.json").write_text(json.dumps(part))


if __name__ == "__main__":
    try:
        require_nltk_data()
    except InputError as error:
        if shutil.which("micromamba"):
            install_from_conda_forge()
        else:
            print(error)
