"""Imports point one way, and the public names stay."""

import ast
import importlib
import inspect
import json
import pkgutil
import re

import pytest

import lbsummary.torch
from launching import ROOT

# A module may import only from the lines below its own.
LAYERS = [
    "__main__",
    "integrations",
    "_cli torch",
    "debug",
    "__init__",
    "_dropin",
    "_summary",
    "_session",
    "_overview",
    "_flushing",
    "_exchange _events",
    "_transport _records",
    "_backends",
    "_kernels",
    "_stats",
    "_base",
]
LEVELS = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
PUBLIC_MODULES = ["lbsummary", "lbsummary.debug", "lbsummary.torch"]
PUBLIC_MODULES += ["lbsummary.integrations.lightning", "lbsummary.integrations.transformers"]


def test_imports_point_down():
    for path in (ROOT / "lbsummary").rglob("*.py"):
        parts = path.relative_to(ROOT / "lbsummary").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    assert LEVELS[name.replace("__version__", "__init__")] > LEVELS[parts[0]], f"{path} imports {name}"


def test_only_the_seams_import_a_framework():
    allowed = {
        "torch": (
            "torch/",
            "_dropin/protos",
            "integrations/",
            "_backends/torch",
            "_kernels/t",
            "_kernels/s",
            "_kernels/norms",
            "_transport/",
            "_cli/doctor",
        ),
        "numba": "_kernels/numba/",
    }
    for path in (ROOT / "lbsummary").rglob("*.py"):
        for name in re.findall(r"^ *(?:import|from) (torch|numba)\b", path.read_text(), re.MULTILINE):
            place = path.relative_to(ROOT / "lbsummary").as_posix()
            assert place.startswith(allowed[name]) or place == "_kernels/choice.py", f"{place} imports {name}"


def own_members(value):
    """Also those of our own base classes."""
    classes = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("lbsummary")]
    return dict.fromkeys(member for base in classes for member in vars(base))


def public_objects():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", (value := getattr(module, name))
            for member in own_members(value):
                found = getattr(value, member, None)
                if not member.startswith("_") and (inspect.isroutine(found) or isinstance(found, property)):
                    yield f"{module.__name__}.{name}.{member}", found


def parameters_of(value):
    # Only `watch` constructs a Watcher, and a SummaryLogger's arguments are Lightning's.
    if value is lbsummary.torch.Watcher or getattr(value, "__name__", "") == "SummaryLogger":
        return []
    if not (inspect.isroutine(value) or "__init__" in own_members(value)):
        return []
    parameters = inspect.signature(value).parameters.values()
    return ["*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty) for p in parameters]


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not value.__doc__] == []


@pytest.mark.parametrize("release", sorted((ROOT / "tests" / "releases").iterdir()), ids=lambda path: path.name)
def test_programs_written_for_a_release_keep_working(release):
    today = {name: parameters_of(value) for name, value in public_objects()}
    interface = json.loads((release / "interface.json").read_text())
    for name, parameters in interface.items():
        if parameters == ["watch_options"]:  # WatchCallback now spells them out.
            parameters = interface["lbsummary.torch.watch"][2:]
        if name not in today:  # A trainer's hook that is now inherited.
            today[name] = parameters_of(pkgutil.resolve_name(name))
        by_position = [one for one in parameters if not one.startswith("*")]
        assert today[name][: len(by_position)] == by_position and {*parameters} <= {*today[name]}, name
        assert all(added.endswith("=") for added in {*today[name]} - {*parameters}), name
