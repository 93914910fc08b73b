"""Finds where raypool's source reaches for a library's private names."""

import ast

from tests.support.servers import ROOT

MODULES = {path: ast.parse(path.read_text()) for path in (ROOT / "raypool").rglob("*.py")}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_imports(library):
    """The modules that import something private from it."""
    found = set()
    for path, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for steps in ((prefix + alias.name).split(".") for alias in node.names):
                    if steps[0] == library and any(map(is_private, steps)):
                        found.add(str(path.relative_to(ROOT)))
    return found


def foreign_attributes():
    """By module: the private attributes and keywords that it uses and raypool never defines."""
    nodes = {path: [*ast.walk(tree)] for path, tree in MODULES.items()}
    own = set()
    for node in (node for path in nodes if path.name != "private.py" for node in nodes[path]):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.Name(name, ast.Store()):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
    found = {}
    for path, each in nodes.items():
        names = {node.attr for node in each if isinstance(node, ast.Attribute)}
        names |= {node.arg for node in each if isinstance(node, ast.keyword) and node.arg}
        if foreign := set(filter(is_private, names)) - own:
            found[str(path.relative_to(ROOT))] = foreign
    return found
