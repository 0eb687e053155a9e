"""What can happen to the links of a large job, on 5 ranks. Each scenario tells the bytes that went to the store."""

import contextlib
import os
import signal
import socket
import sys
import time
from unittest import mock

import numpy as np
import torch.distributed as dist
import zmq
from zmq.utils.monitor import recv_monitor_message

from job import barrier, rank, scenario
from lbsummary import Summary, _transport
from lbsummary._transport import choice, linked, links
from linking import await_links, be_patient, posted
from waiting import until

be_patient()
links._TIME_TO_CONNECT = 120  # Or a slow machine would warn.


def links_of(summary):
    return summary._session._transport._links


def be_impatient():
    linked._TIME_TO_CONFIRM = 0.2


def use_links_again(summary, facts, step):
    """Patience must wait until all ranks have used their new connections, as an old one may still lose a message."""
    await_links(summary)
    be_patient()
    await_links(summary)
    train(summary, [step])
    facts["posted"] = sum(posted)


def train(summary, steps):
    for step in steps:
        summary.sum_reduce_scalar("ranks", 2**rank, step)
        summary.reduce_histogram("bulk", np.random.default_rng(rank).normal(size=9000), step)
        summary.flush()


def sockets():
    """This process's sockets. Each is valid only until the next is taken."""
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            view = socket.socket(fileno=number)
            try:
                yield view
            finally:
                view.detach()


def listening():
    """The addresses on which this process listens."""
    return {one.getsockname() for one in sockets() if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)}


def connections_to(port):
    for one in sockets():
        with contextlib.suppress(OSError):
            if one.family != socket.AF_UNIX and one.getpeername()[1] == port:
                yield one


def store_connections():
    return sum(1 for _ in connections_to(int(os.environ["MASTER_PORT"])))


before, connections_before = listening(), store_connections()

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
    facts["store_connections"] = store_connections() - connections_before

with scenario("small") as facts, mock.patch.object(choice, "LARGEST_SMALL_JOB", 5), Summary("small") as summary:
    train(summary, range(3))
    facts |= {"posted": sum(posted), "listening": [*listening() - before]}

with scenario("new_tree") as facts, Summary("new_tree") as summary:
    await_links(summary)
    train(summary, range(1))
    if rank == 1:
        summary.close()
        await_links(None)
    else:
        train(summary, range(1, 2))
        await_links(summary)
        train(summary, range(2, 3))
        facts["posted"] = sum(posted)

with scenario("cut") as facts, Summary("cut") as summary:
    await_links(summary)
    be_impatient()
    barrier()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    facts["cuts"] = 0
    ports = [None] * 5
    own = links_of(summary)._invitation
    dist.all_gather_object(ports, own and own.port)
    for step in range(40):
        summary.sum_reduce_scalar("ranks", 2**rank, step)
        summary.flush(wait=False)
        time.sleep(0.02)
        if rank > 0 and step % 5 == rank:
            for connection in connections_to(ports[links_of(summary)._parent]):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                    facts["cuts"] += 1
    train(summary, [40])
    use_links_again(summary, facts, 41)
signal.signal(signal.SIGPIPE, signal.SIG_IGN)

for name, deaf in (("unheard", 1), ("unconfirmed", 2)):  # As when a router forgets a connection, and tells nobody.
    with scenario(name) as facts, Summary(name, timeout=60) as summary:
        await_links(summary)
        be_impatient()
        barrier()
        receive = links_of(summary).receive

        def ignore_the_other(deaf=deaf, receive=receive):
            return [(sender, packet) for sender, packet in receive() if rank != deaf or {rank, sender} != {1, 2}]

        with mock.patch.object(links_of(summary), "receive", ignore_the_other):
            barrier()
            train(summary, range(2))
            until(lambda: not summary._session._transport._unconfirmed)
            barrier()
            facts["detoured"] = sum(posted)
        use_links_again(summary, facts, 2)


def is_admitted(invitation, key):
    """Whether ZeroMQ's handshake succeeds with this key, or with none. The client has a name that no child has."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger, client.routing_id = 0, b"99"
        if key is not None:
            client.curve_serverkey = key
            client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with client.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as monitor:
            client.connect(f"tcp://{invitation.address}:{invitation.port}")
            assert monitor.poll(60_000)
            event = recv_monitor_message(monitor)["event"]
            client.disable_monitor()
            return event == zmq.EVENT_HANDSHAKE_SUCCEEDED


with scenario("stranger") as facts, Summary("stranger") as summary, contextlib.ExitStack() as stack:
    await_links(summary)
    if invitation := links_of(summary)._invitation:
        address = invitation.address, invitation.port
        stack.enter_context(socket.create_connection(address, 30))  # One that says nothing.
        stack.enter_context(socket.create_connection(address, 30)).sendall(b"GET / HTTP/1.0\r\n\r\n")
        other_key, _ = zmq.curve_keypair()
        facts["admitted"] = [is_admitted(invitation, key) for key in (invitation.key, other_key, None)]
    train(summary, range(3))
    facts["posted"] = sum(posted)

with scenario("forked") as facts, contextlib.ExitStack() as stack, Summary("forked") as summary:
    await_links(summary)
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


@contextlib.contextmanager
def without_pyzmq(ranks):
    with mock.patch.dict(sys.modules), mock.patch.dict(vars(_transport)):
        if rank in ranks:
            sys.modules["zmq"] = None
            del sys.modules[links.__name__], _transport.links
        yield


@contextlib.contextmanager
def calling_a_shut_port():
    connect = links.Links._connect
    with socket.socket() as shut, mock.patch.object(links, "_TIME_TO_CONNECT", 0):
        shut.bind(("127.0.0.1", 0))  # Nothing listens there.
        port = shut.getsockname()[1]
        with mock.patch.object(links.Links, "_connect", lambda self, place: connect(self, place._replace(port=port))):
            yield


faults = {
    "cannot_listen": mock.patch.object(links, "_endpoint", return_value="tcp://127.0.0.1:no-port"),
    "cannot_connect": calling_a_shut_port(),
    "other_machine": mock.patch.object(socket, "gethostname", return_value=f"node{rank}"),
    "no_pyzmq": without_pyzmq(range(5)),
    "one_without_pyzmq": without_pyzmq([3]),
}
for name, fault in faults.items():
    with scenario(name), fault, Summary(name) as summary:
        train(summary, range(3))
        if rank == 0:
            until(lambda: summary._session._transport.warning)
