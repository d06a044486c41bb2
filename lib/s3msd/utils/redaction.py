"""Remove private paths and URLs from the settings that are published."""

import os
import re
from pathlib import Path
from typing import Any


def redact_private_values(value: Any) -> Any:
    """Mask URLs and launchers, and reduce paths outside the project to their last component."""
    if isinstance(value, dict):
        private = dict.fromkeys(value.keys() & {"launcher", "cloud_endpoint"})
        return {
            redact_private_values(key): redact_private_values(item)
            for key, item in (value | private).items()
        }
    if isinstance(value, list):
        return list(map(redact_private_values, value))
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"https?://\S+", value):
        return "https://withheld"
    if not value.startswith(("/", "~/", "../")):
        return value
    path = Path(os.path.normpath(Path.cwd() / os.path.expanduser(value)))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
