"""Hash the syntax tree of a module and of the project modules that it imports.

Comments, docstrings and formatting are ignored. DVC stages and caches are keyed by these hashes.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_file, hash_values

LIB_DIRECTORY = Path(__file__).resolve().parents[2]
UNHASHED_MODULES = {
    "s3msd.utils.progress",
    "s3msd.pipeline.trackers",
    "s3msd.pipeline.git_filter",
    "s3msd.pipeline.signals",
}
"""These cannot affect a result, so editing them invalidates no stage."""


def hash_module_with_imports(module: str) -> str:
    """Return a cache key. Call it at import time, since the files may be edited later."""
    return hash_values(hash_modules([module]))


def hash_modules(modules: Iterable[str]) -> dict[str, str]:
    """Return the hash of each file of `modules` and of their transitive imports."""
    hashes = {}
    visited = set(UNHASHED_MODULES)
    pending = list(modules)
    while pending:
        module = pending.pop()
        path = _find_module_file(module)
        if module in visited or not path:
            continue
        visited.add(module)
        hashes[path], imports, constants = _parse_module(path, path.read_bytes())
        pending += imports
        # A parent package's `__init__` runs first, so hash it, but do not follow its imports.
        for directory in path.relative_to(LIB_DIRECTORY).parents[:-1]:
            init_file = LIB_DIRECTORY / directory / "__init__.py"
            if init_file.exists():
                hashes[init_file] = _parse_module(init_file, init_file.read_bytes())[0]
        # Include the data files in the same directory that the module names.
        for file in path.parent.iterdir():
            if file.name in constants and file.is_file() and file.suffix != ".py":
                hashes[file] = hash_file(file)
    return {path.relative_to(LIB_DIRECTORY).as_posix(): hashes[path] for path in sorted(hashes)}


def parse_code(source: str | bytes, name: str) -> ast.Module:
    """Parse `source`, without docstrings and `TYPE_CHECKING` blocks."""
    try:
        return ast.Module(DocstringStripper().visit(ast.parse(source)).body, [])
    except SyntaxError as error:
        raise InputError(f"{name}, line {error.lineno}: {error.msg}. Correct it.") from None


def hash_syntax_tree(tree: ast.Module) -> str:
    return hash_values(ast.unparse(tree))


def iter_imports(tree: ast.Module, package: str = "") -> Iterator[str]:
    """Yield every imported module, including those imported inside functions.

    Outside `lib/`, the last component of a name may be an attribute.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                is_attribute = _find_module_file(source) and not _find_module_file(name)
                yield source if is_attribute else name


@cache
def _parse_module(path: Path, source: bytes) -> tuple[str, list[str], set[object]]:
    """Return a module's hash, imports and constants, which may name data files."""
    tree = parse_code(source, str(path.relative_to(LIB_DIRECTORY.parent)))
    package = ".".join(path.parent.relative_to(LIB_DIRECTORY).parts)
    constants: set[object] = {n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)}
    return hash_syntax_tree(tree), list(iter_imports(tree, package)), constants


def _find_module_file(module: str) -> Path | None:
    """Search all of a project's `lib/`, but only `s3msd` in site-packages."""
    if LIB_DIRECTORY.name != "lib" and module.partition(".")[0] != "s3msd":
        return None
    stem = LIB_DIRECTORY.joinpath(*module.split("."))
    # Match the exact name: on a case-insensitive file system, a class can match a module's file.
    paths = [stem / "__init__.py", stem.with_suffix(".py")]
    return next((path for path in paths if path.is_file() and path in path.parent.iterdir()), None)


class DocstringStripper(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_If(self, node: ast.If) -> ast.AST | None:
        is_type_only = ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
        return None if is_type_only else self.generic_visit(node)
