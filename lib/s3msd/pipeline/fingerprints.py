"""Fingerprints of the stages' sources: code, datasets, models and external prediction files.

DVC hashes a path's bytes. But saving a notebook changes its bytes and not its code, and a dataset
may be any path or a Hub repository. So the first stage writes a fingerprint of each source to
`runs/<name>/sources/`, and the other stages depend on those files.
"""

import ast
import json
import re
from collections.abc import Iterable
from pathlib import Path

from s3msd.config.pipeline import DataConfig, PipelineConfig
from s3msd.config.settings import FocusConfig
from s3msd.data.loading import list_dataset_files
from s3msd.utils import code_hash, hub
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_files, hash_values
from s3msd.utils.plugins import hash_plugin_code

STAGE_PARAMETERS = {
    *("params_file", "method", "seed", "iteration"),
    *("name", "first", "second", "picture", "caption", "folder", "in_place"),
}
"""The stage injects these, so fingerprints ignore their values in the parameters cell."""
METHOD_PLACEHOLDER = "${item.run.method}"


def list_sources(text: str, methods: Iterable[str] = ()) -> list[str]:
    """Return the source names in the `dvc.yaml` excerpt `text`, expanded for each of `methods`."""
    names = set(re.findall(r"/sources/([\w./${}-]+)\.json", text))
    expanded = {name.replace(METHOD_PLACEHOLDER, method) for name in names for method in methods}
    return sorted(expanded | {name for name in names if METHOD_PLACEHOLDER not in name})


def compute_fingerprint(source: str, params: PipelineConfig) -> dict[str, str]:
    """Return a hash for each part of `source`. A name that is not listed below is a notebook."""
    if source == "data":
        return _hash_data(params.data, params.model.adapter)
    if source == "model":
        adapter_hashes = _hash_matching_files(params.model.adapter, "adapter_*", "s3msd.json")
        return _hash_model(params.model.name, params.model.revision) | adapter_hashes
    if source == "detector":
        return _hash_detector(params.focus)
    if source == "scorer":
        return _hash_model(params.experiments.bertscore_model) if params.scored_runs else {}
    if source.startswith("methods/"):
        method = source.removeprefix("methods/")
        method_config = params.methods[method]
        return (
            _hash_detector(params.get_method_settings(method).focus)
            | _hash_model(method_config.encoder)
            | hash_plugin_code(method_config.code)
        )
    if source == "outside":
        for name, file in params.report.files.items():
            if not Path(file).is_file():
                raise InputError(f"report.files.{name}: {file} does not exist.")
        return hash_files(map(Path, params.report.files.values()))
    path = Path("notebooks", f"{source}.ipynb")
    tree = parse_notebook(path)
    hashes = {str(path): code_hash.hash_syntax_tree(tree)}
    for module, module_hash in code_hash.hash_modules(code_hash.iter_imports(tree)).items():
        hashes[f"lib/{module}"] = module_hash
    return hashes


def parse_notebook(path: Path) -> ast.Module:
    """Parse the code cells as one module, without `STAGE_PARAMETERS` and cells tagged `display`."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from git.") from None
    statements = []
    for cell_number, cell in enumerate(cells, start=1):
        tags = {*cell["metadata"].get("tags", [])}
        if cell["cell_type"] == "code" and "display" not in tags:
            body = parse_cell("".join(cell["source"]), f"{path}, cell {cell_number}").body
            parameter_tags = {"parameters", "injected-parameters"} & tags
            statements += [
                statement
                for statement in body
                if not (parameter_tags and _get_assigned_name(statement) in STAGE_PARAMETERS)
            ]
    return ast.Module(statements, [])


def parse_cell(source: str, name: str) -> ast.Module:
    from IPython.core.inputtransformer2 import TransformerManager

    # The cell may contain IPython magics.
    return code_hash.parse_code(TransformerManager().transform_cell(source), name)


def _get_assigned_name(statement: ast.stmt) -> str | None:
    return ast.unparse(statement.targets[0]) if isinstance(statement, ast.Assign) else None


def _hash_data(data: DataConfig, initial_adapter: str | None) -> dict[str, str]:
    hashes = _hash_matching_files(initial_adapter, "trained-on.json")
    for source in filter(None, [data.path, data.shift, *data.avoid, data.references]):
        tables, images = list_dataset_files(source, data)
        hashes |= hash_files(tables) | {f"a picture of {source}": hash_values(hash_files(images))}
    return hashes


def _hash_detector(focus: FocusConfig) -> dict[str, str]:
    return _hash_model(focus.local_model) if focus.detector == "local" else {}


def _hash_model(name: str | None, revision: str = "main") -> dict[str, str]:
    """Return the model's commit, since another program may update the Hub cache at any time."""
    return {name: hub.get_model_revision(hub.download_config(name, revision))} if name else {}


def _hash_matching_files(directory: str | None, *patterns: str) -> dict[str, str]:
    paths = (
        [path for pattern in patterns for path in Path(directory).glob(pattern)]
        if directory
        else []
    )
    return hash_files(sorted(paths))
