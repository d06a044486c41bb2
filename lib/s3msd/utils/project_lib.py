"""Import `s3msd` from the project's `lib/`, which DVC tracks, not from the installed release."""

import os
import sys
from pathlib import Path


def switch_to_project_lib() -> bool:
    """Make this process and its children import `lib/s3msd`.

    Return whether another copy was loaded, in which case the caller must repeat its imports.
    """
    lib = Path("lib").resolve()
    if not (lib / "s3msd").is_dir():
        return False
    search_paths = [str(lib), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, dict.fromkeys(search_paths)))
    if (lib / "s3msd").resolve() == Path(__file__).resolve().parents[1]:
        return False
    sys.path.insert(0, str(lib))
    for name in [name for name in sys.modules if name.partition(".")[0] == "s3msd"]:
        del sys.modules[name]
    return True
