"""Every variant of the Triton programs compiles for real GPUs. Triton caches the code, so only a change is slow."""

import json
import os
from pathlib import Path

import pytest

from launching import ENVIRONMENT, JOBS, run

triton = pytest.importorskip("triton")
# The job gets this process's Triton, which under `make test-tritons` is not the installed one.
PATH = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(Path(triton.__file__).parents[1])])


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_assembly(tmp_path, target):
    env = {"TRITON_INTERPRET": "0", "PYTHONPATH": PATH}
    finished = run(tmp_path, JOBS / "compile_triton.py", target, env=env, timeout=600)
    programs = [json.loads(line) for line in finished.out.splitlines()]
    names = {program["name"].split()[0] for program in programs}
    assert names == {"sweep", "sweep_each", "refine", "survey", "finish", "finish_each"}
    assert {program["triton"] for program in programs} == {triton.__version__}
    assert "Warning" not in finished.err
    for program in programs:
        name = program["name"]
        # Triton 3.8 spills one counter of a float8 variant, which costs two of its loop's 380 instructions.
        assert program["spilled"] <= (8 if "float8" in name else 0) and not program["flushes_subnormals"], name
        assert not any("cas" in atomic or "cmp" in atomic for atomic in program["atomics"]), name
        if name.startswith("sweep"):
            assert program["float64_in_loops"] == ("moments" in name or ("float32" in name and "range" not in name)), (
                name
            )
        if name.startswith(("sweep", "refine")) and "gaps" not in name:
            assert program["widest_load"] >= (64 if "float8" in name else 128), name
