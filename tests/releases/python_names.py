"""Lists the package's public names with their parameters: python -m tests.releases.python_names"""

import ast
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path
from unittest import mock

import hostagent

# Only the daemon has PyGObject.
WITHOUT_GLIB = {name: mock.Mock() for name in ("gi", "gi.repository", "pydbus")}


def parameters(value):
    """Each that may be left out ends in `=`, and each that must be named begins with `:`."""
    if not (callable(value) and (inspect.isroutine(value) or inspect.isclass(value))):
        return []
    try:
        found = inspect.signature(value).parameters.values()
    except ValueError:
        return []
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}
    return [
        f"{marks.get(each.kind.name, '')}{each.name}{'' if each.default is each.empty else '='}"
        for each in found
    ]


def resolve(name):
    module, _, path = name.partition(":")
    value = importlib.import_module(module)
    for attribute in filter(None, path.split(".")):
        value = getattr(value, attribute)
    return value


def public_names():
    for module in pkgutil.walk_packages(hostagent.__path__, "hostagent."):
        if not module.name.endswith("__main__"):
            yield module.name
            yield from _defined(ast.parse(inspect.getsource(resolve(module.name))), f"{module.name}:")


def _defined(scope, prefix):
    for node in scope.body:
        if isinstance(node, ast.Assign):
            written = (name for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))
            names = [name.id for name in written if isinstance(name.ctx, ast.Store)]
        elif isinstance(node, ast.AnnAssign):
            # A class's fields are its parameters.
            names = [node.target.id] if isinstance(scope, ast.Module) else []
        else:
            names = [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
        # A type variable and a logger serve only their own module.
        for name in (name for name in names if not name.startswith("_") and name not in ("T", "log")):
            yield prefix + name
            if isinstance(node, ast.ClassDef):
                yield from _defined(node, f"{prefix}{name}.")


def breaks(line):
    """Why a program that was written against this line of the list would fail now."""
    name, *promised = line.split()
    try:
        present = parameters(resolve(name))
    except (ImportError, AttributeError) as error:
        return f"{name}: {error}"

    def positional(words):
        return [word.rstrip("=") for word in words if not word.startswith((":", "**"))]

    by_name = {word.strip(":="): word for word in present}
    is_kept = (
        positional(present)[: len(positional(promised))] == positional(promised)
        and all(word.strip(":=") in by_name for word in promised)
        and all(word.endswith("=") or word[0] == "*" or word in promised for word in present)
    )
    return None if is_kept else f"{name} took {promised}, and takes {present}"


if __name__ == "__main__":
    sys.modules.update(WITHOUT_GLIB)
    if len(sys.argv) > 1:
        promises = Path(sys.argv[1]).read_text().splitlines()
        sys.exit("\n".join(filter(None, map(breaks, promises))) or None)
    for name in sorted(set(public_names())):
        print(name, *parameters(resolve(name)))
