"""Load a method's `code` file, which may define losses, views, filters and perturbations."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path
from types import ModuleType

from s3msd.utils.code_hash import (
    LIB_DIRECTORY,
    hash_modules,
    hash_syntax_tree,
    iter_imports,
    parse_code,
)
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values


def resolve_plugin[T](name: str, registry: Mapping[str, T], file: str | None, key: str) -> T:
    """Look up `name` in `file`, then in `registry`. `key` is the setting that errors report."""
    expected_type = type(next(iter(registry.values())))
    if file:
        module = _load_module(file, hash_values(hash_plugin_code(file)))
        if isinstance(plugin := vars(module).get(name), expected_type):
            return plugin
    if name in registry:
        return registry[name]
    raise InputError(
        f"{key}: {name!r} is not one of: {', '.join(registry)}. Correct it, or define it in "
        f"{file or 'a file that the method names as its `code`'}, as docs/contributing.md shows."
    )


def hash_plugin_code(file: str | None) -> dict[str, str]:
    """Hash `file` and the project modules that it imports, transitively."""
    if not file:
        return {}
    file_hashes, imports = hash_custom_files(file)
    return file_hashes | hash_modules(imports)


def hash_custom_files(file: str) -> tuple[dict[str, str], set[str]]:
    """Hash `file` and the modules outside `lib/` that it imports. Also return all their imports."""
    if not Path(file).is_file():
        raise InputError(f"code: {file} does not exist. Give its path from the project's root.")
    file_hashes: dict[str, str] = {}
    imports: set[str] = set()
    pending = [file]
    while pending:
        path = pending.pop()
        if path in file_hashes:
            continue
        tree = parse_code(Path(path).read_bytes(), path)
        file_hashes[path] = hash_syntax_tree(tree)
        for module in iter_imports(tree, _get_package(path)):
            imports.add(module)
            for directory in (Path(), Path(file).parent):
                pending += _find_module_files(module, directory)
    return file_hashes, imports


def _get_package(path: str) -> str:
    return ".".join(Path(path).parent.parts)


def _find_module_files(module: str, directory: Path) -> Iterator[str]:
    """Yield the files under `directory` that importing `module` executes."""
    for stem in accumulate(module.split("."), Path.joinpath, initial=directory):
        candidates = [stem / "__init__.py", Path(f"{stem}.py")] if stem != directory else []
        yield from (str(path) for path in candidates if path.is_file())


@cache
def _load_module(file: str, code_hash: str) -> ModuleType:
    """Execute `file` once for each `code_hash`. Its helper modules are imported again with it."""
    helpers = {Path(path).resolve() for path in hash_custom_files(file)[0]}
    for name, path in _list_project_modules().items():
        if path in helpers and name != "__main__":
            del sys.modules[name]
    imported_before = _list_project_modules()

    module = ModuleType(f"plugin_{code_hash}")
    module.__package__ = _get_package(file)
    module.__file__ = file
    sys.modules[module.__name__] = module  # A dataclass looks up its module there.
    exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))

    hashed = helpers | {LIB_DIRECTORY / name for name in hash_plugin_code(file)}
    imported = dict(_list_project_modules().items() - imported_before.items())
    if unhashed := set(imported.values()) - hashed:
        for name in imported:
            del sys.modules[name]
        raise InputError(
            f"code: {file} imports {min(unhashed)} dynamically or through sys.path, so an edit to "
            "it would rerun nothing. Import it by its path from the project's root, as in "
            "`from ideas.helper import name`."
        )
    return module


def _list_project_modules() -> dict[str, Path]:
    """Return the imported modules under the project root, except `s3msd` and installed ones."""
    root = Path.cwd()
    files = {
        name: Path(file).absolute()
        for name, module in sys.modules.copy().items()
        if isinstance(module, ModuleType) and (file := vars(module).get("__file__"))
        if not file.startswith((sys.prefix, sys.base_prefix)) and name.split(".")[0] != "s3msd"
    }
    return {
        name: path.resolve()
        for name, path in files.items()
        if root in path.parents and path.is_file()
    }
