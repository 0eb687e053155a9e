"""Imports point one way, and the public names stay."""

import ast
import importlib
import inspect
import json
import pkgutil
import re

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
HOMES_OF_PRIVATE_NAMES = ("_base/internals", "_base/dynamo", "torch/_compat", "integrations/_compat", "torch/_model/")
USERS_OF_ONE_PRIVATE_NAME = {
    *("_base/subnormals.py", "_dropin/protos.py", "_transport/store.py"),
    *("_kernels/choice.py", "_kernels/norms.py", "_kernels/numba/compiler.py", "_kernels/numba/sweep.py"),
    *("integrations/_reductions.py", "integrations/lightning.py"),
    "debug/_blobs.py",  # It only has suffixes that look like such names.
}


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


def test_other_libraries_private_names_keep_to_their_files():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "lbsummary").rglob("*.py")}
    ours = {"_replace", "_make", "_asdict", "_fields", "_getframe", "_current_frames", "_exit"}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    users = set()
    for path, tree in trees.items():
        names = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        names += [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and type(node.value) is str]
        names += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and not node.level]
        if any(re.fullmatch(r"(\w+\.)*_[a-zA-Z][\w.]*", name) and name not in ours for name in names):
            users.add(path.relative_to(ROOT / "lbsummary").as_posix())
    assert {path for path in users if not path.startswith(HOMES_OF_PRIVATE_NAMES)} == USERS_OF_ONE_PRIVATE_NAME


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
    """As the releases store them: "*" marks a name that must be given as a keyword, and "=" one with a default."""
    names = []
    for parameter in inspect.signature(value).parameters.values():
        mark = "*" if parameter.kind == parameter.KEYWORD_ONLY else ""
        default = "" if parameter.default is parameter.empty else "="
        names.append(mark + parameter.name + default)
    return names


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects() if not value.__doc__] == []


def test_programs_written_for_the_last_release_keep_working():
    """Each release passed this test, so the last one stands for all."""
    last = max((ROOT / "tests" / "releases").iterdir(), key=lambda path: [*map(int, path.name.split("."))])
    for name, promised in json.loads((last / "interface.json").read_text()).items():
        value = pkgutil.resolve_name(name)
        if not promised or not value.__module__.startswith("lbsummary"):  # What we inherit has its library's signature.
            continue
        today = parameters_of(value)
        by_position = [one for one in promised if not one.startswith("*")]
        assert today[: len(by_position)] == by_position and {*promised} <= {*today}, name
        assert all(added.endswith("=") for added in {*today} - {*promised}), name
