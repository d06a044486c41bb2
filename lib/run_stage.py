"""The command of every stage. As a script in `lib/`, it imports this project's own package."""

import sys

from s3msd.pipeline.signals import exit_on_interrupt
from s3msd.utils.project_lib import switch_to_project_lib

switch_to_project_lib()  # For the notebook's kernel.
# jsonschema would spend 1.5 s per stage importing this optional URL grammar.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
with exit_on_interrupt():  # Also handle a signal during the import.
    from s3msd.pipeline.stage import main

    main()
