import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.machine.cache import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
# PyGObject comes from the distribution.
NOT_FROM_PYPI = {*sys.stdlib_module_names, "hostagent", "tests", "benchmarks", "gi"}
RUNS_IN_VLLM = CHECKOUT / "tests/servers/vllm_arithmetic.py"


def imported_by(folder):
    for file in set((CHECKOUT / folder).rglob("*.py")) - {RUNS_IN_VLLM}:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [alias.name for alias in node.names]
                )
                yield from (name.partition(".")[0] for name in names)


@pytest.mark.parametrize(("folders", "extra"), [(["hostagent"], []), (["tests", "benchmarks"], ["dev"])])
def test_every_package_that_is_imported_is_declared(folders, extra):
    requirements = sum((PROJECT["optional-dependencies"][name] for name in extra), PROJECT["dependencies"])
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    providers = packages_distributions()
    modules = {module for folder in folders for module in imported_by(folder)} - NOT_FROM_PYPI
    assert modules and {canonicalize_name(providers[module][0]) for module in modules} - declared == set()
