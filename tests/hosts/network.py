"""Three hosts on one machine. Each is a network namespace, and a fourth holds the switch that joins only them."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

HOSTS = ("alder", "birch", "cedar")
ADDRESSES = {host: f"10.77.0.{number}" for number, host in enumerate(HOSTS, 1)}

# It takes the arguments of ssh, so that mpirun can use it.
ENTER = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec {prefix}$host unshare --uts --ipc --mount \\
    sh -c "hostname $host && mount --bind {folder}/$host.hosts /etc/hosts && exec $*"
"""


def ip(*arguments):
    done = subprocess.run(["ip", *arguments], capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, f"ip {' '.join(arguments)}: {done.stderr}"
    return done.stdout


class Network:
    """The hosts, with a script that runs a command on one: `enter HOST COMMAND`."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        self._folder = folder
        self._prefix = f"lbsummary-{os.getpid()}-"
        self._switch = self._make_namespace("switch", cleanup)
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        for host, address in ADDRESSES.items():
            namespace = self._make_namespace(host, cleanup)
            ip("-n", self._switch, "link", "add", host, "up", "type", "veth", "peer", "eth0", "netns", namespace)
            ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", namespace, "link", "set", "eth0", "up")
            ip("-n", namespace, "link", "set", "lo", "up")
            self.plug_in(host)
            self.set_names(host, ADDRESSES)
        self.enter = folder / "enter"
        self.enter.write_text(ENTER.format(prefix=self._prefix, folder=folder))
        self.enter.chmod(0o755)

    def set_names(self, host, addresses):
        """Write that host's /etc/hosts."""
        lines = ["127.0.0.1 localhost", *(f"{address} {name}" for name, address in addresses.items())]
        (self._folder / f"{host}.hosts").write_text("\n".join(lines) + "\n")

    def cut_off(self, host):
        """Its packets vanish in the switch, and neither side is told."""
        ip("-n", self._switch, "link", "set", host, "nomaster")

    def plug_in(self, host):
        ip("-n", self._switch, "link", "set", host, "master", "bridge0")

    def _make_namespace(self, name, cleanup):
        namespace = self._prefix + name
        ip("netns", "add", namespace)
        cleanup.callback(_remove, namespace)
        return namespace


def _remove(namespace):
    for process_id in ip("netns", "pids", namespace).split():  # A launcher cannot end the ranks that it cannot reach.
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process_id), signal.SIGKILL)
    ip("netns", "delete", namespace)
