"""Real ranks that leave, raise, stall or die. Each rank adds 2**rank to 'ranks', which so shows who was counted."""

import pytest

from launching import JOBS, LAUNCHERS, LINKED, MPI, run
from reading import Log

ALL = 31
ROLES = pytest.mark.parametrize("faulty", [0, 1, 2], ids=["root", "inner", "leaf"])


@pytest.fixture(scope="module", params=[*LAUNCHERS, LINKED])
def job(request, tmp_path_factory):
    return run(tmp_path_factory.mktemp("faults"), JOBS / "faults.py", launcher=request.param, ranks=5, preload="torch")


def counted(job, name):
    return Log(job.folder / name).series("ranks")


def outcomes(job, name):
    return [(facts["error"], facts.get("ranks")) for facts in (job.result(name, rank) for rank in range(5))]


def all_blame(faulty):
    return [("KeyError", None) if rank == faulty else ("RankError", [faulty]) for rank in range(5)]


@ROLES
def test_a_rank_may_close_early(job, faulty):
    assert outcomes(job, f"early{faulty}") == [(None, None)] * 5
    assert counted(job, f"early{faulty}") == list(enumerate([ALL] * 3 + [ALL - 2**faulty] * 2))


def test_closing_early_does_not_wait_for_the_next_flush(job):
    assert outcomes(job, "closes_long_before") == [(None, None)] * 5
    assert counted(job, "closes_long_before") == [(0, ALL), (1, ALL - 2)]


def test_exit_status_0_is_an_orderly_close(job):
    assert outcomes(job, "exit0") == [("SystemExit" if rank == 3 else None, None) for rank in range(5)]
    assert counted(job, "exit0") == [(0, ALL), (1, ALL - 8), (2, ALL - 8)]


@ROLES
def test_an_exception_surfaces_and_last_records_are_written(job, faulty):
    assert outcomes(job, f"raises{faulty}") == all_blame(faulty)
    assert counted(job, f"raises{faulty}") == list(enumerate([ALL] * 3))
    assert "the real cause" in job.result(f"raises{faulty}", 4)["message"]


@ROLES
def test_a_stopped_rank_alone_is_blamed(job, faulty):
    name = f"stopped{faulty}"
    assert outcomes(job, name) == [("RankError", [faulty])] * 5
    points = counted(job, name)
    if faulty == 0 and points[2] == (2, ALL - 1):  # Its thread woke before its program, whose part then came late.
        del points[2]
    assert points[:3] == list(enumerate([ALL, ALL, ALL - 2**faulty if faulty else ALL]))
    # Rank 0 may finish the round that awaited it before it reads that the others have left.
    assert points[3:] == [] or (faulty, points[3:]) == (0, [(3, 1)])
    (warning,) = job.result(name, 0 if faulty else 4)["warnings"]
    assert f"for rank {faulty}, and gives up" in warning


def test_a_slow_root_is_not_blamed_for_the_rank_it_awaits(job):
    assert outcomes(job, "slow_root_and_absent_leaf") == [("RankError", [2])] * 5


def test_a_slow_rank_only_draws_a_warning(job):
    assert outcomes(job, "slow") == [(None, None)] * 5
    # If the wait has counted as a hang, the first point was written then, and again with the slow rank's part.
    assert counted(job, "slow") in ([(0, ALL), (1, ALL), (2, ALL)], [(0, ALL - 4), (0, ALL), (1, ALL), (2, ALL)])
    assert [len(job.result("slow", rank)["warnings"]) for rank in range(5)] == [1, 0, 0, 0, 0]


def test_a_slow_rank_beside_a_failed_one_is_neither_blamed_nor_lost(job):
    assert outcomes(job, "slow_beside_failed") == all_blame(1)
    assert counted(job, "slow_beside_failed")[-1] == (0, ALL)


def test_all_ranks_raise_at_once(job):
    assert outcomes(job, "all_raise") == [("KeyError", None)] * 5
    assert counted(job, "all_raise") == [(0, ALL)]


def test_survivors_may_go_on(job):
    assert [job.result("survivors", rank).get("caught") for rank in range(5)] == [[3], [3], [3], None, [3]]
    assert counted(job, "survivors") == list(enumerate([ALL - 8] * 3))


def test_rank_0_writes_for_survivors_after_it_has_closed(job):
    assert [error for error, _ in outcomes(job, "survivors_after_root")] == ["RankError", None, None, "KeyError", None]
    assert counted(job, "survivors_after_root") == list(enumerate([ALL - 1] + [ALL - 9] * 3))


def test_a_signal_inside_flush_loses_nothing(job):
    assert outcomes(job, "interrupted") == [
        ("KeyboardInterrupt", None) if r == 1 else ("RankError", [1]) for r in range(5)
    ]
    assert counted(job, "interrupted")[-1] == (0, ALL)
    assert outcomes(job, "closed_by_handler") == [(None, None)] * 5
    assert counted(job, "closed_by_handler") == [(0, ALL), (1, ALL - 2), (2, ALL - 2)]


def test_a_warning_turned_into_an_error_loses_nothing(job):
    assert outcomes(job, "strict") == [(None, None)] * 5
    assert "'bad' holds 5 NaN" in job.result("strict", 0)["raised"] and "'huge' reaches 1e+40" in job.err
    assert counted(job, "strict") == list(enumerate([ALL] * 3))


@pytest.mark.parametrize(("name", "words"), [("no_folder", "'a_file/below': [Errno 20]"), ("url", "s3://bucket/run")])
def test_a_bad_logdir_raises_on_every_rank(job, name, words):
    assert outcomes(job, name) == [("SummaryError", None)] * 5
    assert all(words in job.result(name, rank)["message"] for rank in range(5))
    assert not list(job.folder.glob("s3*"))


def test_constructing_on_rank_0_alone_is_explained(job):
    facts = job.result("alone", 0)
    assert (facts["error"], facts["ranks"]) == ("RankError", [1, 2, 3, 4])
    assert all("Every rank must construct" in text for text in (facts["message"], facts["warnings"][0]))
    assert not (job.folder / "alone").exists()


def end(folder, fault, faulty, launcher="mpirun", python=(), ranks=5):
    finished = run(folder, *python, JOBS / "endings.py", fault, faulty, launcher=launcher, ranks=ranks, check=False)
    return finished, Log(folder / "log").series("ranks")


@pytest.mark.mpi
@ROLES
@pytest.mark.parametrize("python", [(), ("-m", "mpi4py")], ids=["plain", "mpi4py"])
def test_an_exception_ends_the_job_after_the_write(tmp_path, faulty, python):
    finished, series = end(tmp_path, "raises", faulty, python=python)
    assert finished.status != 0 and "the real cause" in finished.err
    assert series == [(0, ALL), (1, ALL)]


def test_an_exception_ends_a_torchrun_job_after_the_write(tmp_path):
    finished, series = end(tmp_path, "raises", 2, "torchrun", ranks=3)
    assert finished.status != 0 and "the real cause" in finished.err
    assert series == [(0, 7), (1, 7)]


@pytest.mark.mpi
@pytest.mark.parametrize("faulty", [0, 1])
def test_an_exception_does_not_wait_for_busy_ranks(tmp_path, faulty):
    finished, series = end(tmp_path, "raises_while_others_work", faulty)
    assert finished.result("end", faulty)["error"] == "KeyError" and finished.result("end", faulty)["seconds"] < 5
    assert [finished.result("end", rank)["ranks"] for rank in range(5) if rank != faulty] == [[faulty]] * 4
    assert series == [(0, ALL), (1, ALL)]


@pytest.mark.mpi
def test_an_uncaught_exception_without_a_with_block(tmp_path):
    finished, series = end(tmp_path, "uncaught", 3)
    assert "RankError: rank 3 left by an exception (KeyError" in finished.err
    assert series == [(0, ALL), (1, ALL)]


@pytest.mark.parametrize(
    ("launcher", "faulty"), [*(pytest.param("mpirun", n, marks=MPI.marks) for n in range(3)), ("torchrun", 0)]
)
def test_what_was_flushed_survives_kill_9(tmp_path, launcher, faulty):
    ranks = 5 if launcher == "mpirun" else 2
    finished, series = end(tmp_path, "killed", faulty, launcher, ranks=ranks)
    assert finished.status != 0
    assert series == [(0, 2**ranks - 1), (1, 2**ranks - 1)]


@pytest.mark.parametrize(
    ("launcher", "fault"),
    [
        *(pytest.param("mpirun", fault, marks=MPI.marks) for fault in ("unclosed", "finalized")),
        ("torchrun", "unclosed"),
        (LINKED, "unclosed"),
    ],
)
def test_ending_without_close_writes_what_is_pending(tmp_path, launcher, fault):
    finished, series = end(tmp_path, fault, 0, launcher, ranks=3)
    assert finished.status == 0, finished.err
    assert series == [(0, 7), (1, 7)]


def test_a_restart_by_torchrun_finds_no_stale_state(tmp_path):
    run(tmp_path, "--max-restarts", 1, JOBS / "restarted.py", launcher="torchrun", ranks=2)
    assert Log(tmp_path / "log").series("ranks") == [(0, 2)]


@pytest.mark.parametrize("launcher", [*LAUNCHERS, LINKED])
def test_summaries_leave_nothing_behind(tmp_path, launcher):
    count = {"mpirun": 2100, "torchrun": 300, LINKED: 30}[launcher]
    finished = run(tmp_path, JOBS / "many.py", count, launcher=launcher, ranks=2, preload="torch")
    for rank in range(2):
        before, after = finished.result("many", rank)["counts"]
        assert before == after
    assert Log(tmp_path / "runs" / str(count - 1)).series("ranks") == [(count - 1, 2)]
