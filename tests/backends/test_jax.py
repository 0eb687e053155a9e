"""JAX arrays on two real processes, and jax.distributed without MPI."""

from pathlib import Path

import numpy as np
import pytest

from launching import JOBS, free_port, run
from reading import Log, assert_stats

VALUES = np.arange(48).reshape(4, 12) - 7
LAYOUTS = ["both", "rows", "columns", "interleaved", "copies"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    finished = run(tmp_path_factory.mktemp("jax"), JOBS / "jax_shards.py", free_port(), launcher="mpirun", ranks=2)
    facts = [finished.result("jax", rank) for rank in range(2)]
    assert [(told["error"], told.get("message"), told["warnings"]) for told in facts] == [(None, None, [])] * 2
    return Log(finished.folder / "log"), facts


@pytest.mark.mpi
def test_shards_count_once_and_copies_not_again(job):
    log, facts = job
    for name in [*LAYOUTS, "local", "single", "closed over"]:
        assert_stats(log, f"replicated/{name}", VALUES)
    for name in [*LAYOUTS, "bfloat16", "held", "on one process"]:
        assert_stats(log, name, VALUES)
    assert_stats(log, "list", [VALUES, VALUES])
    assert_stats(log, "int4", range(4))
    assert log.scalar("empty/2norm") == 0
    assert [told["host copies"] for told in facts] == [[], []]


@pytest.mark.mpi
def test_an_array_on_one_ranks_devices_is_its_shard(job):
    assert_stats(job[0], "local", [VALUES, VALUES])
    assert_stats(job[0], "single", [VALUES, VALUES + 1])


@pytest.mark.mpi
def test_a_summary_of_one_process_counts_all_that_it_holds(job):
    log = Log(Path(job[0].events.path).with_name("self1"))
    assert_stats(log, "columns", VALUES)
    assert_stats(log, "rows", VALUES[2:])
    assert log.scalar("five") == 5


@pytest.mark.mpi
def test_a_default_writer_refuses_a_part_and_takes_copies(job):
    log, facts = job
    for rank, told in enumerate(facts):
        assert [refusal and "does not span" in refusal for refusal in told["parts"]] == [True, True, None, None]
        own = Log(Path(log.events.path).with_name(f"default{rank}"))
        assert own.tags == {"columns", "copies"} and own.histogram("columns").num == VALUES.size


@pytest.mark.mpi
def test_a_complex_array_gives_its_magnitudes(job):
    assert_stats(job[0], "complex", 5 * np.abs(VALUES))


@pytest.mark.mpi
def test_scalars_and_sums(job):
    log, _ = job
    assert log.series("scalar") == [(5, 5)]
    expected = {"rank0/each": 5, "rank1/each": 5, "weighted": 0.25, "sum/copies": 5, "sum/shards": 7, "sum/single": 10}
    assert {tag: log.scalar(tag) for tag in expected} == expected


@pytest.mark.mpi
def test_images_and_dumps(job):
    log, facts = job
    sheet = [[1, 2, 5, 6], [3, 4, 7, 8], [9, 10, 13, 14], [11, 12, 15, 16]]
    for name in ("batch", "halves", "copies"):
        assert log.pixels(f"images/{name}")[np.ix_([0, 1, 4, 5], [0, 1, 4, 5])].tolist() == sheet
    assert log.pixels("images/first").tolist() == [[1, 2], [3, 4]]
    assert log.pixels("images/scale").tolist() == [[0, 3, 0, 0, 0, 255]]
    assert facts[1]["seen"] == VALUES[:, [3, 4, 5, 9, 10, 11]].tolist()


@pytest.mark.mpi
def test_what_has_no_real_values_is_refused(job):
    causes = ["tracer", "tracer", "deleted", "unreduced", "key<", "complex", "ragged"]
    for refusal, cause in zip(job[1][1]["refusals"], causes, strict=True):
        assert "tag 'bad'" in refusal and cause in refusal


WITHOUT_MPI = """
import subprocess, sys
rank, address = int(sys.argv[1]), "127.0.0.1:" + sys.argv[2]
other = None if rank else subprocess.Popen([sys.executable, __file__, "1", sys.argv[2]])
sys.modules["torch"] = None
import jax, lbsummary
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, initialization_timeout=60)
try:
    lbsummary.Summary("log")
except lbsummary.SummaryError as error:
    sys.stdout.write(f"{lbsummary.DummySummary().rank} {error}\\n")
lbsummary.Summary(f"own{rank}", "self").close()
jax.distributed.shutdown()
if other:
    sys.exit(other.wait(60))
"""


def test_jax_distributed_without_mpi_is_told_the_remedy(tmp_path):
    (tmp_path / "program.py").write_text(WITHOUT_MPI)
    lines = sorted(run(tmp_path, "program.py", 0, free_port()).out.splitlines())
    assert [line.partition(" (")[0] for line in lines] == [f"{r} jax.distributed started 2 processes" for r in (0, 1)]
    assert "mpirun" in lines[0] and sorted(path.name for path in tmp_path.iterdir()) == ["own0", "own1", "program.py"]
