"""What `lbsummary doctor` says of a torchrun job's needs."""

import resource
import sys

import pytest

from launching import run
from lbsummary._cli import doctor

UNDER_A_LOW_LIMIT = """
import resource, sys
from lbsummary._cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (104, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
print("status", main(["doctor"]))
"""


def test_a_limit_on_open_files_that_is_too_low_for_the_job_is_a_problem(tmp_path):
    (tmp_path / "low.py").write_text(UNDER_A_LOW_LIMIT)
    out = run(tmp_path, "low.py", launcher="torchrun", ranks=2, preload="torch").out
    assert out.count("Problem (files): with 2 ranks") == 1 and "ulimit -n" in out and "status 1" in out


@pytest.mark.parametrize(("limit", "most"), [(256, 52), (1024, 924)])
def test_a_large_job_needs_one_file_for_each_rank_and_a_small_one_three(monkeypatch, limit, most):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))
    assert not doctor._check_files(most).problem and doctor._check_files(most + 1).problem


def test_only_a_large_job_misses_pyzmq(monkeypatch):
    assert not doctor._check_links(65).problem
    monkeypatch.setitem(sys.modules, "zmq", None)
    assert not doctor._check_links(64).problem and "pip install pyzmq" in doctor._check_links(65).problem
