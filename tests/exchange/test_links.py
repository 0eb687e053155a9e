"""A large job under torchrun, in which parents and children talk past the store. test_rank_faults.py runs on it too."""

import pytest

from launching import JOBS, LINKED, run
from reading import Log

ALL = 31


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("links"), JOBS / "links.py", launcher=LINKED, ranks=5, preload="torch")


def facts(job, name, field):
    assert [job.result(name, rank).get("message") for rank in range(5)] == [None] * 5
    return [job.result(name, rank).get(field) for rank in range(5)]


def assert_whole_and_quiet(job, name, counts):
    assert facts(job, name, "warnings") == [[]] * 5
    assert Log(job.folder / name).series("ranks") == list(enumerate(counts))


def test_a_small_job_uses_the_store_and_opens_no_port(job):
    assert_whole_and_quiet(job, "small", [ALL] * 3)
    assert facts(job, "small", "listening") == [[]] * 5 and min(facts(job, "small", "posted")[1:]) > 3000


def test_in_a_large_job_the_store_carries_nothing_and_only_parents_listen(job):
    assert_whole_and_quiet(job, "large", [ALL] * 3)
    assert facts(job, "large", "posted") == [0] * 5
    hosts = [[host for host, _ in addresses] for addresses in facts(job, "large", "listening")]
    assert hosts == [["127.0.0.1"] * count for count in (2, 2, 0, 2, 0)]  # One port for each Summary.
    assert facts(job, "large", "second") == [ALL] * 5
    assert next((job.folder / "second").iterdir()).read_bytes().count(b"x" * 9_000_000) == 3


def test_in_a_large_job_only_rank_0_opens_connections_to_the_store(job):
    assert facts(job, "large", "store_connections")[1:] == [0] * 4


def test_the_links_follow_the_tree_when_a_parent_leaves(job):
    assert_whole_and_quiet(job, "new_tree", [ALL, ALL - 2, ALL - 2])
    assert facts(job, "new_tree", "posted") == [0, None, 0, 0, 0]


def test_links_that_are_cut_lose_nothing_and_are_made_again(job):
    assert_whole_and_quiet(job, "cut", [ALL] * 42)
    assert min(facts(job, "cut", "cuts")[1:]) > 0
    assert facts(job, "cut", "posted") == [0] * 5


@pytest.mark.parametrize("name", ["unheard", "unconfirmed"])
def test_what_a_silent_link_loses_goes_through_the_store(job, name):
    assert_whole_and_quiet(job, name, [ALL] * 3)
    assert facts(job, name, "detoured")[2] > 3000 and facts(job, name, "posted") == [0] * 5
    assert max(facts(job, name, "seconds")) < 40


@pytest.mark.parametrize("name", ["stranger", "forked"])
def test_other_processes_disturb_no_link(job, name):
    assert_whole_and_quiet(job, name, [ALL] * 3)
    assert facts(job, name, "posted") == [0] * 5


def test_a_parent_admits_only_the_key_that_it_gave_out(job):
    outcomes = [True, False, False]  # With that key, with another, and with none.
    assert facts(job, "stranger", "admitted") == [outcomes, outcomes, None, outcomes, None]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cannot_listen", "cannot listen for other ranks (Invalid argument"),
        ("cannot_connect", "has not reached rank"),
        ("other_machine", "with --rdzv-backend=c10d as each host's --local-addr"),
        ("no_pyzmq", "rank 0 cannot connect to others without `pip install pyzmq`"),
        ("one_without_pyzmq", "rank 3 cannot connect to others without `pip install pyzmq`"),
    ],
)
def test_without_links_the_store_carries_everything_with_one_warning(job, name, words):
    (warning,), *others = facts(job, name, "warnings")
    assert words in warning and "through the torch.distributed store" in warning and others == [[]] * 4
    assert Log(job.folder / name).series("ranks") == list(enumerate([ALL] * 3))
