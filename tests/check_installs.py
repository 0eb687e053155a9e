"""Builds the wheel and the sdist, installs them as users do, and runs the README's example outside the checkout.

python tests/check_installs.py OLDEST_PYTHON NEWEST_PYTHON
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import ROOT
from reading import Log


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=900, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}\n{done.stderr}")
    return done.stdout


def check(title, python, requirements, ranks, kernel):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "venv", "bin")
        call(python, "-m", "venv", "venv", cwd=folder)
        call(programs / "pip", "install", "--upgrade", "pip", cwd=folder)  # Older ones refuse `git+file:///`.
        call(programs / "pip", "install", *requirements, cwd=folder)
        example = [programs / "python", ROOT / "examples" / "first.py"]
        call(*([programs / "mpirun", "-n", ranks] if ranks > 1 else []), *example, cwd=folder)
        log = Log(Path(folder, "runs", "first"))
        assert len(log.series("weights/mean")) == 100 and log.histogram("weights/histogram").num == ranks * 10_000
        # Large enough for the compiled kernel, in every variant.
        assert call(programs / "python", "-c", LARGE, cwd=folder).split() == [kernel, *["49999.0"] * 6, "99"]
        assert call(programs / "lbsummary", "--version", cwd=folder).startswith("lbsummary")
    print(f"ok  {python}: {title}", flush=True)


LARGE = """
import numpy
from lbsummary._backends import measure
from lbsummary._kernels import host_kernel_status
from lbsummary._stats import Need
print(host_kernel_status()[0], *(measure(numpy.arange(50000, dtype=t), n).moments.greatest for t in "fd" for n in Need))
print(int(measure(numpy.full(50000, 99, "f2"), Need.HISTOGRAM).moments.mean()))
"""


def main(oldest, newest):
    with tempfile.TemporaryDirectory() as dist:
        call(sys.executable, "-m", "build", "--outdir", dist, ROOT, cwd=dist)
        (wheel,), (sdist,) = Path(dist).glob("*.whl"), Path(dist).glob("*.tar.gz")
        for python in (oldest, newest):
            check("the wheel, with extras", python, [f"{wheel}[fast,mpich]"], 2, "numba")
            check("a git URL, without Numba", python, [f"lbsummary[mpich] @ git+{ROOT.as_uri()}"], 2, "numpy")
            os.environ["MPI4PY_LIBMPI"] = "/no/such/libmpi.so"  # In case this machine has one.
            check("the sdist, with no MPI library", python, [sdist], 1, "numpy")
            del os.environ["MPI4PY_LIBMPI"]
        project = (ROOT / "pyproject.toml").read_text().partition("[project]")[2]
        lowest = [f"{name}=={version}" for name, version in re.findall(r'"([\w-]+)>=([\d.]+)"', project)]
        check("the lowest versions: " + " ".join(lowest), oldest, [wheel, *lowest], 2, "numba")


if __name__ == "__main__":
    main(*sys.argv[1:])
