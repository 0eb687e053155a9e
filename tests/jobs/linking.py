"""Shows whether a large job's links carry its messages."""

import time

import torch
import torch.distributed as dist

from lbsummary._transport import linked, store
from waiting import until

posted = []  # The sizes of this rank's messages through the store.
_send = store.StoreTransport.send


def _counted_send(self, receiver, message):
    posted.append(len(message))
    _send(self, receiver, message)


store.StoreTransport.send = _counted_send


def await_links(summary):
    """All ranks flush until none has needed the store for it. A rank that has closed passes None."""
    deadline = time.monotonic() + 90
    while True:
        posted.clear()
        if summary is not None:
            summary.flush()
            until(lambda: not summary._session._transport._unconfirmed)
        count = torch.tensor(len(posted))
        dist.all_reduce(count)
        if count == 0:
            break
        assert time.monotonic() < deadline
        time.sleep(0.02)
    posted.clear()


def be_patient():
    """From now on, a slow machine is not taken for a link that loses messages."""
    linked._TIME_TO_CONFIRM = 120
