"""Missing, broken and mismatched parts, as a Summary and as `lbsummary doctor` meet them."""

import concurrent.futures
import shutil

import pytest

from launching import LAUNCHERS, ROOT, is_open_mpi, run
from reading import Log

DOCTOR = ("-m", "lbsummary", "doctor")
LOG_ONE = "import lbsummary\nwith lbsummary.Summary('log') as s: s.reduce_stats('w', [0.5] * 20000, 0)"
NO_LIBRARY = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}


def shadow(folder, package, text):
    (folder / "shadow" / package).mkdir(parents=True)
    (folder / "shadow" / package / "__init__.py").write_text(text)
    return {"PYTHONPATH": str(folder / "shadow")}


def other_launcher():
    """The variables of a launcher that does not match the library."""
    prefix = "PMI" if is_open_mpi() else "OMPI_COMM_WORLD"
    return {f"{prefix}_SIZE": "4", f"{prefix}_RANK": "0"}


def test_importing_loads_nothing_heavy(tmp_path):
    text = "import sys, lbsummary, lbsummary.debug; lbsummary.DummySummary(); print(*sys.modules)"
    assert not {"torch", "mpi4py", "numba", "tensorboardX", "PIL"} & set(run(tmp_path, "-c", text).out.split())


@pytest.mark.mpi
@pytest.mark.parametrize("hidden_on", [0, 1])
def test_only_rank_0_needs_tensorboardx(tmp_path, hidden_on):
    text = f"""
import runpy, sys
from mpi4py import MPI
if MPI.COMM_WORLD.rank == {hidden_on}:
    sys.modules["tensorboardX"] = None
runpy.run_path({str(ROOT / "examples" / "digits.py")!r}, run_name="__main__")
"""
    finished = run(tmp_path, "-c", text, "--steps", 50, launcher="mpirun", ranks=2)
    assert "step   50/50" in finished.out
    if hidden_on == 0:
        assert finished.err.count("SummaryWarning") == 1 and "pip install" in finished.err
        assert not list(tmp_path.iterdir())
    else:
        assert "SummaryWarning" not in finished.err and len(Log(tmp_path / "runs/digits").series("train/loss")) == 51


def test_a_protobuf_conflict_brings_the_dummy(tmp_path):
    env = shadow(tmp_path, "tensorboardX", "raise TypeError('Descriptors cannot be created directly.')")
    finished = run(tmp_path, "-c", LOG_ONE + "\nprint(type(s).__name__, s.enabled)", env=env)
    assert finished.out == "DummySummary False\n" and "TypeError: Descriptors cannot" in finished.err
    assert not (tmp_path / "log").exists()
    doctor = run(tmp_path, *DOCTOR, env=env, check=False)
    assert doctor.status == 1 and "Problem (writer)" in doctor.out and "Descriptors cannot" in doctor.out


def test_one_process_needs_neither_mpi_nor_numba(tmp_path):
    env = shadow(tmp_path, "numba", "raise SystemError('wrong NumPy')") | NO_LIBRARY | {"SLURM_NTASKS": "8"}
    run(tmp_path, "-c", LOG_ONE, env=env)
    assert Log(tmp_path / "log").scalar("w/mean") == 0.5
    doctor = run(tmp_path, *DOCTOR, env=env, check=False)
    assert doctor.status == 1 and "finds no MPI library" in doctor.out and "kernel  NumPy" in doctor.out


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (other_launcher, "does not match the MPI library"),
        (lambda: {"WORLD_SIZE": "4", "RANK": "0"}, "init_process_group"),
        (lambda: other_launcher() | NO_LIBRARY, "finds no MPI library"),
    ],
)
def test_ranks_that_each_see_a_world_of_1_refuse(tmp_path, variables, words):
    finished = run(tmp_path, "-c", LOG_ONE, env=variables(), check=False)
    assert "lbsummary.SummaryError" in finished.err and words in finished.err and not list(tmp_path.iterdir())


@pytest.mark.mpi
def test_doctor_recognises_a_launcher_that_does_not_match(tmp_path):
    launched = run(tmp_path, *DOCTOR, env=other_launcher(), check=False)
    assert launched.status == 1 and "does not match the MPI library" in launched.out
    (tmp_path / "mpirun").write_text(
        f"#!/bin/sh\necho '{'HYDRA build details' if is_open_mpi() else 'mpirun (Open MPI) 5'}'"
    )
    (tmp_path / "mpirun").chmod(0o755)
    alone = run(tmp_path, *DOCTOR, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, check=False)
    assert alone.status == 1 and "does not match the library" in alone.out


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_doctor_under_a_launcher(tmp_path, launcher):
    out = run(tmp_path, *DOCTOR, launcher=launcher, ranks=2).out
    assert out.count("ranks   2, all answering") == 1 and "kernel  Numba" in out and "No problems found." in out


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("numpy", 0, "kernel  NumPy (LBSUMMARY_KERNEL=numpy)"),
        ("torch", 0, "kernel  torch"),
        ("cuda", 1, "must be one of"),
    ],
)
def test_doctor_shows_a_forced_kernel(tmp_path, name, status, words):
    doctor = run(tmp_path, *DOCTOR, env={"LBSUMMARY_KERNEL": name}, check=False)
    assert doctor.status == status and words in doctor.out


def test_a_forced_kernel_that_cannot_load_is_an_error(tmp_path):
    env = shadow(tmp_path, "numba", "raise SystemError('wrong NumPy')") | {"LBSUMMARY_KERNEL": "numba"}
    assert "numba kernel, which cannot be loaded (SystemError" in run(tmp_path, "-c", LOG_ONE, env=env, check=False).err


MEASURE = """
import os, sys, numpy
os.environ["LBSUMMARY_KERNEL"] = "numba"
from lbsummary._backends import measure
from lbsummary._kernels.host import job_for_floats
from lbsummary._kernels.numba.kernel import loops_of
from lbsummary._stats import Need
values, need = numpy.arange(20000, dtype=sys.argv[1]), Need(int(sys.argv[2]))
(loop,) = loops_of(job_for_floats(need, len(values), values.itemsize))
print(measure(values, need).moments.greatest, len(loop.stats.cache_hits))
"""


def test_ranks_may_compile_at_once_into_one_cache(tmp_path):
    def start(variant):
        return run(tmp_path, "-c", MEASURE, *variant, env={"NUMBA_CACHE_DIR": str(tmp_path / "cache")}).out

    variants = [("f4", 0), ("f8", 0), ("f4", 1), ("f4", 1)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert [out.split()[0] for out in pool.map(start, variants)] == ["19999.0"] * 4
        assert list(pool.map(start, variants[:3])) == ["19999.0 1\n"] * 3
    for path in (tmp_path / "cache").rglob("*.nb*"):
        path.write_bytes(b"damaged")
    assert start(variants[0]) == "19999.0 0\n"


def test_an_install_with_nowhere_to_cache(tmp_path):
    """Files stand where the cache folders would be, which stops even root."""
    shutil.copytree(ROOT / "lbsummary", tmp_path / "lbsummary", ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := tmp_path / "lbsummary" / "_kernels" / "numba" / "__pycache__").touch()
    env = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": str(blocked)}
    assert run(tmp_path, "-c", MEASURE, "f4", 0, env=env).out == "19999.0 0\n"
    assert not list(tmp_path.rglob("*.nbi"))
