"""What can happen to the links of a large job, on 5 ranks. Each scenario tells the bytes that went to the store."""

import contextlib
import os
import signal
import socket
import struct
import time
from unittest import mock

import numpy as np

from job import barrier, rank, scenario
from lbsummary import Summary
from lbsummary._transport import choice, links, store
from waiting import until

posted = []
post = store.StoreTransport._post
store.StoreTransport._post = lambda self, *rest: (posted.append(len(rest[-1])), post(self, *rest))
FAMILY = {0: {1, 3}, 1: {0, 2}, 2: {1}, 3: {0, 4}, 4: {3}}[rank]


def links_of(summary):
    return summary._session._transport._links


def addresses_of(summary):
    return [listener.getsockname() for listener in [links_of(summary)._listener] if listener]


def await_links(summary, neighbours=FAMILY):
    until(lambda: set(links_of(summary)._ready) == neighbours)
    barrier()
    posted.clear()


def train(summary, steps):
    for step in steps:
        summary.sum_reduce_scalar("ranks", 2**rank, step)
        summary.reduce_histogram("bulk", np.random.default_rng(rank).normal(size=9000), step)
        summary.flush()


def listening():
    """The addresses on which this process listens."""
    found = set()
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            view = socket.socket(fileno=number)
            if view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(view.getsockname())
            view.detach()
    return found


before = listening()

with scenario("small") as facts, mock.patch.object(choice, "LARGEST_SMALL_JOB", 5), Summary("small") as summary:
    train(summary, range(3))
    facts |= {"posted": sum(posted), "listening": [*listening() - before]}

with scenario("large") as facts, Summary("large") as summary, Summary("second") as second:
    await_links(summary)
    await_links(second)
    for step in range(3):
        if rank == 2:
            second.report_text("long", "x" * 9_000_000, step)  # More than a socket takes at once.
        train(summary, [step])
        second.sum_reduce_scalar("ranks", 2**rank, step)
        facts["second"] = second.flush(read=["ranks"])["ranks"]
    facts |= {"posted": sum(posted), "listening": [*listening() - before]}

with scenario("new_tree") as facts, Summary("new_tree") as summary:
    await_links(summary)
    train(summary, range(1))
    if rank == 1:
        summary.close()
        barrier()
    else:
        train(summary, range(1, 2))
        await_links(summary, {0: {2, 3}, 2: {0}, 3: {0, 4}, 4: {3}}[rank])
        train(summary, range(2, 3))
        facts["posted"] = sum(posted)

with scenario("cut") as facts, Summary("cut") as summary:
    await_links(summary)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for step in range(40):
        summary.sum_reduce_scalar("ranks", 2**rank, step)
        summary.flush(wait=False)
        time.sleep(0.003)
        if step % 5 == rank:
            for link in list(links_of(summary)._ready.values()):
                with contextlib.suppress(OSError):
                    link.socket.shutdown(socket.SHUT_RDWR)
    train(summary, range(40, 42))
    await_links(summary)
    train(summary, range(42, 43))
    facts["posted"] = sum(posted)
signal.signal(signal.SIGPIPE, signal.SIG_IGN)

for name, deaf in (("unheard", 1), ("unconfirmed", 2)):  # As when a router forgets a connection, and tells nobody.
    with scenario(name), Summary(name, timeout=60) as summary:
        await_links(summary)
        if rank == deaf:
            link = links_of(summary)._ready[3 - deaf]
            link.read = lambda link=link: link.socket.recv(0) or time.sleep(0.01) or iter(())
        barrier()
        train(summary, range(2))

with scenario("stranger") as facts, Summary("stranger") as summary, contextlib.ExitStack() as stack:
    await_links(summary)
    for address in addresses_of(summary):
        stack.enter_context(socket.create_connection(address, 30))  # One that says nothing.
        for words in (b"GET / HTTP/1.0\r\n\r\n", struct.pack("<q16sq", 24, b"a wrong password", rank + 1)):
            stranger = stack.enter_context(socket.create_connection(address, 30))
            stranger.sendall(words)
            with contextlib.suppress(ConnectionError):
                assert stranger.recv(1) == b""
    train(summary, range(3))
    facts["posted"] = sum(posted)

with scenario("forked") as facts, contextlib.ExitStack() as stack:
    with Summary("forked") as summary:
        await_links(summary)
        addresses = addresses_of(summary)
        if not (brief := os.fork()):
            train(summary, range(5, 6))
            summary.close()
            os._exit(0)
        os.waitpid(brief, 0)
        if not (lasting := os.fork()):
            time.sleep(120)
            os._exit(0)
        stack.callback(os.kill, lasting, signal.SIGKILL)
        train(summary, range(3))
        facts["posted"] = sum(posted)
    for address in addresses:  # The child still holds a copy of the socket.
        with socket.socket() as probe:
            facts["refused"] = probe.connect_ex(address) != 0

with socket.socket() as shut:
    shut.bind(("127.0.0.1", 0))  # Nothing listens there.
    call = links.Links.call
    faults = {
        "cannot_listen": mock.patch.object(socket, "create_server", side_effect=PermissionError("not allowed")),
        "cannot_connect": mock.patch.object(
            links.Links,
            "call",
            lambda self, parent, asked: call(self, parent, asked._replace(port=shut.getsockname()[1])),
        ),
        "other_machine": mock.patch.object(socket, "gethostname", return_value=f"node{rank}"),
    }
    for name, fault in faults.items():
        with scenario(name), fault, Summary(name) as summary:
            if rank == 0:
                until(lambda: summary._session._transport.warning)
            train(summary, range(3))
