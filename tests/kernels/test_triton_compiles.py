"""Every variant of the Triton programs compiles for real GPUs. Triton caches the code, so only a change is slow."""

import json

import pytest

from launching import JOBS, run

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_the_assembly(tmp_path, target):
    finished = run(tmp_path, JOBS / "compile_triton.py", target, env={"TRITON_INTERPRET": "0"}, timeout=600)
    programs = [json.loads(line) for line in finished.out.splitlines()]
    names = {program["name"].split()[0] for program in programs}
    assert names == {"sweep", "sweep_each", "refine", "survey", "finish", "finish_each"}
    assert "Warning" not in finished.err
    for program in programs:
        name = program["name"]
        assert not program["spilled"] and not program["flushes_subnormals"], name
        assert not any("cas" in atomic or "cmp" in atomic for atomic in program["atomics"]), name
        if name.startswith("sweep"):
            assert program["float64_in_loops"] == ("moments" in name or ("float32" in name and "range" not in name)), (
                name
            )
        if name.startswith(("sweep", "refine")) and "gaps" not in name:
            assert program["widest_load"] >= (64 if "float8" in name else 128), name
