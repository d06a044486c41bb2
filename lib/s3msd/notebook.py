"""Notebook initialization: the working directory, the configuration and the output paths."""

import gc
import os
import warnings
from importlib import import_module
from pathlib import Path

from s3msd.config.loading import load_params
from s3msd.config.paths import INTERACTIVE_OUTPUT_VARIABLE, RunPaths
from s3msd.config.pipeline import PipelineConfig
from s3msd.pipeline.git_filter import configure_git_filter
from s3msd.pipeline.profiles import PROFILE_DIRECTORY, generate_pipeline
from s3msd.utils.progress import use_thread_lock
from s3msd.utils.project_lib import switch_to_project_lib


def begin(params_file: str) -> tuple[PipelineConfig, RunPaths]:
    """Change to the project root, as DVC does, and return the configuration and the run's paths.

    `params_file` is a complete params file, or the name or path of a profile.
    """
    gc.set_threshold(20_000)  # The default threshold slows the imports by seconds.
    warnings.filterwarnings("ignore", message="IProgress not found")
    os.chdir(_find_project_root())
    if switch_to_project_lib():
        result: tuple[PipelineConfig, RunPaths] = import_module("s3msd.notebook").begin(params_file)
        return result

    params = load_params(_resolve_params_file(Path(params_file)))
    if "DVC_STAGE" in os.environ:
        use_thread_lock()
        return params, RunPaths(params.name)
    configure_git_filter()  # A conda or pip install has not defined it.
    output_directory = Path(os.environ.get(INTERACTIVE_OUTPUT_VARIABLE, "scratch"))
    print(f"Interactive run: outputs go to {output_directory}/, not to the pipeline's directories.")
    return params, RunPaths(params.name, output_directory)


def _resolve_params_file(path: Path) -> Path:
    is_profile_name = path.name == str(path) and not path.is_file()
    if is_profile_name or path.parent.resolve() == PROFILE_DIRECTORY.resolve():
        return generate_pipeline(path.name.removesuffix(".yaml")) / "params.yaml"
    return path


def _find_project_root() -> Path:
    for directory in (Path.cwd(), *Path.cwd().parents):
        if (directory / ".dvc").is_dir():
            return directory
    return Path.cwd()
