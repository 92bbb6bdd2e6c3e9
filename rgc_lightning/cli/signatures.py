"""A class's arguments, read from its source file. Importing the class would import torch, which takes seconds."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any


@cache
def stub_class(path: str) -> type:
    """Return an empty class with the docstrings, the untyped arguments and the `data_class` of the class at `path`."""
    module, source = _find(*path.rsplit(".", 1))
    # Not of this package, in which jsonargparse would look the name up and so import the real class.
    members: dict[str, Any] = {"__doc__": ast.get_docstring(source), "__module__": "builtins"}
    for node in source.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            node.body, node.decorator_list, node.returns = [ast.Expr(ast.Constant(ast.get_docstring(node)))], [], None
            for argument in node.args.args + node.args.kwonlyargs:
                argument.annotation = None
            node.args.defaults = [_literal(module, each) for each in node.args.defaults]
            node.args.kw_defaults = [_literal(module, each) for each in node.args.kw_defaults]
            exec(ast.unparse(node), {}, members)
        elif _binds(node, "data_class"):
            members["data_class"] = stub_class(f"{module}.{node.value.id}")
    return type(source.name, (), members)


def _literal(module: str, node: Any) -> Any:
    """Return a default's value where the default is the name of a constant."""
    if not isinstance(node, ast.Name):
        return node
    module, assignment = _find(module, node.id)
    return _literal(module, assignment.value)


def _find(module: str, name: str) -> tuple[str, Any]:
    """Return the module that defines `name`, following `from ... import`, and the definition."""
    package, *parts = module.split(".")
    spec = find_spec(package)  # for a submodule, it would import the parents
    base = Path(spec.origin if spec and spec.origin else "").parent.joinpath(*parts)
    file = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
    for node in ast.parse(file.read_bytes()).body if file.is_file() else []:
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return _find(node.module or "", name)
        if _binds(node, name) or (isinstance(node, ast.ClassDef) and node.name == name):
            return module, node
    raise ImportError(f"{module} has no {name}.")


def _binds(node: Any, name: str) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name
