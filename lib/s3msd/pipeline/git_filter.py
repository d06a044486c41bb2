"""Define the git filter that `.gitattributes` applies to `notebooks/`: it strips their outputs."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

NBSTRIPOUT = (
    "import sys; sys.modules['rfc3987_syntax'] = None; "
    "from nbstripout._nbstripout import main; sys.exit(main())"
)
"""jsonschema would spend 1.5 s per notebook importing `rfc3987_syntax`, an optional URL grammar."""


def configure_git_filter(directory: Path = Path()) -> None:
    """Set the filter in the repository that contains `directory`, if there is one."""
    if not shutil.which("git"):
        return
    settings = {
        "clean": shlex.join([sys.executable, "-c", NBSTRIPOUT, "--keep-id"]),
        "smudge": "cat",
        "required": "true",  # If the filter fails, git fails instead of staging the outputs.
    }
    for key, value in settings.items():
        command = ["git", "config", "--local", f"filter.nbstripout.{key}", value]
        subprocess.run(command, cwd=directory, capture_output=True, check=False)


if __name__ == "__main__":
    configure_git_filter()
