"""The entry point of each rank: run the job that `launch_distributed` pickled to a directory."""

import gc
import os
import pickle
import sys
import traceback
from pathlib import Path

from s3msd.pipeline.signals import terminate_with_launcher
from s3msd.utils import distributed
from s3msd.utils.errors import InputError, translate_oom_error
from s3msd.utils.io import write_atomically
from s3msd.utils.progress import use_thread_lock


def main(job_directory: Path) -> int:
    os.environ[distributed.WORKER_VARIABLE] = "1"
    # With LOCAL_RANK set, the trainer would wrap a single process's model in DDP.
    if distributed.get_world_size() == 1 and distributed.get_local_rank() == 0:
        os.environ.pop("LOCAL_RANK", None)
    terminate_with_launcher()
    use_thread_lock()
    gc.set_threshold(20_000)  # The default threshold slows the imports by seconds.
    outcome: object
    try:
        outcome_type = "result"
        outcome = (
            distributed.get_world_size(),
            pickle.loads((job_directory / "job").read_bytes())(),
        )
    except InputError as error:
        outcome_type = "error"
        outcome = error
    except Exception as error:
        cause = f"Process {distributed.get_rank()} failed.\n{traceback.format_exc()}"
        outcome_type = "error"
        outcome = translate_oom_error(error) or RuntimeError(cause)
    with write_atomically(
        job_directory / f"{outcome_type}-{distributed.get_rank():05}"
    ) as temporary_path:
        temporary_path.write_bytes(pickle.dumps(outcome))
    return int(outcome_type == "error")


if __name__ == "__main__":
    exit_code = main(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(exit_code)  # A normal exit can block indefinitely on a failed rank.
