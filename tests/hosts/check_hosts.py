"""Jobs that cross a network, under mpirun and under torchrun with links. `make test-hosts` runs this, as root."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from network import ADDRESSES, HOSTS, Network

from launching import ENVIRONMENT, JOBS, MPIRUN, Finished
from reading import Log

PROGRAM = str(Path(__file__).with_name("across_hosts.py"))
RANKS = range(6)
ALL = 63
FIRST, SECOND, _ = HOSTS  # The second has ranks 2 and 3, and the third host's ranks are below those in the tree.
OVER_THE_NETWORK = {
    "GLOO_SOCKET_IFNAME": "eth0",
    "FI_PROVIDER": "tcp",
    "UCX_TLS": "tcp",
    "UCX_TCP_KEEPIDLE": "inf",  # Or UCX gives up on a host that is cut off, and MPICH's next send to it crashes.
    "JOB_IS_LARGE": "1",
}
BOTH = pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])


class Cluster:
    """A network, and the one job that runs on it."""

    def __init__(self, folder, cleanup):
        self.folder = folder
        self._cleanup = cleanup
        self._launchers = []
        cleanup.callback(self._await_launchers)  # It runs last, when removing the hosts has ended them.
        self.network = Network(folder, cleanup)

    def launch(self, launcher, scenario):
        if launcher == "mpirun":
            options = ["-launcher", "ssh", "-launcher-exec", str(self.network.enter), "-localhost", FIRST]
            options += ["-hosts", ",".join(HOSTS), "-ppn", "2", "-n", "6"]
            self._start(FIRST, [MPIRUN, *options, sys.executable, PROGRAM, scenario])
            return
        for number, host in enumerate(HOSTS):
            self.torchrun(host, ["--node-rank", str(number), "--master-addr", ADDRESSES[FIRST]], scenario)

    def torchrun(self, host, options, scenario):
        torchrun = [sys.executable, str(JOBS / "forking_torchrun.py"), "torch"]
        self._start(host, [*torchrun, "--nnodes", "3", "--nproc-per-node", "2", *options, PROGRAM, scenario])

    def output(self):
        return (self.folder / "output").read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while True:
            is_running = any(launcher.poll() is None for launcher in self._launchers)
            if condition():
                return
            assert is_running and time.monotonic() < deadline, self.output()
            time.sleep(0.1)

    def told(self, name):
        """What each rank has passed to `job.tell`, once all have."""
        paths = [self.folder / f"{name}.{rank}.json" for rank in RANKS]
        self.wait_until(lambda: all(path.exists() and path.stat().st_size for path in paths))
        return [Finished(0, "", "", self.folder).result(name, rank) for rank in RANKS]

    def cut_off_when_ready(self, host):
        self.told("ready")
        self.network.cut_off(host)
        (self.folder / "cut").touch()

    def assert_ends_well(self):
        assert [launcher.wait(120) for launcher in self._launchers] == [0] * len(self._launchers), self.output()

    def series(self):
        return Log(self.folder / "log").series("ranks")

    def _start(self, host, command):
        with open(self.folder / "output", "a") as output:
            launcher = subprocess.Popen(
                [self.network.enter, host, shlex.join(command)],
                cwd=self.folder,
                env=os.environ | ENVIRONMENT | OVER_THE_NETWORK,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._launchers.append(launcher)

    def _await_launchers(self):
        for launcher in self._launchers:
            launcher.wait(30)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Cluster(tmp_path, cleanup)


@BOTH
def test_points_are_whole(cluster, launcher):
    cluster.launch(launcher, "healthy")
    done = cluster.told("done")
    cluster.assert_ends_well()
    assert [facts["host"] for facts in done] == sorted(HOSTS * 2)
    assert [facts["warnings"] for facts in done] == [[]] * 6
    assert cluster.series() == list(enumerate([ALL] * 20))
    assert Log(cluster.folder / "log").histogram("bulk").num == 6 * 9000
    if launcher == "torchrun":
        assert [facts["detours"] for facts in cluster.told("trained")] == [0] * 6


@BOTH
def test_a_host_that_is_cut_off_is_named_and_loses_nothing_if_it_comes_back(cluster, launcher):
    cluster.launch(launcher, "comes_back")
    cluster.cut_off_when_ready(SECOND)
    cluster.wait_until(lambda: "no rank has recorded" in cluster.output())
    cluster.network.plug_in(SECOND)
    (cluster.folder / "mended").touch()
    cluster.told("done")
    cluster.assert_ends_well()
    assert "Ranks 2-3 do not answer" in cluster.output()
    assert dict(cluster.series()) == dict.fromkeys(range(20), ALL)  # A point may have been written again.
    if launcher == "torchrun":
        assert [facts["detours"] for facts in cluster.told("trained")] == [0] * 6


@BOTH
def test_a_host_that_stays_away_is_blamed_at_the_timeout(cluster, launcher):
    cluster.launch(launcher, "stays_away")
    cluster.cut_off_when_ready(SECOND)
    done = cluster.told("done")
    assert [facts.get("blamed") for facts in done] == [[2, 3], [2, 3], [0], [0], [2, 3], [2, 3]]
    assert all(19 < facts["flush_seconds"] < 25 and facts["seconds"] < 30 for facts in done), done
    assert cluster.series() == list(enumerate([ALL] * 10 + [ALL - 4 - 8]))


@pytest.mark.parametrize("has_remedy", [False, True], ids=["warns", "local-addr"])
def test_a_host_that_takes_its_own_name_for_loopback(cluster, has_remedy):
    """Debian's and Ubuntu's /etc/hosts do so."""
    cluster.network.set_names(FIRST, ADDRESSES | {FIRST: "127.0.1.1"})
    for host in HOSTS:
        options = ["--rdzv-backend", "c10d", "--rdzv-endpoint", ADDRESSES[FIRST]]
        options += ["--rdzv-conf", f"is_host={host == FIRST}"]
        if has_remedy:
            options += ["--local-addr", ADDRESSES[host]]
        cluster.torchrun(host, options, "healthy" if has_remedy else "plain")
    warnings = [warning for facts in cluster.told("done") for warning in facts["warnings"]]
    assert cluster.series() == list(enumerate([ALL] * 20))
    if has_remedy:
        assert warnings == [] and [facts["detours"] for facts in cluster.told("trained")] == [0] * 6
    else:
        assert len(warnings) == 1 and "--local-addr" in warnings[0]
