"""Logs to S3 through outages, a restart, a fork and the interpreter's exit."""

import os
import socket
import sys
from pathlib import Path

import fsspec
from s3fs import S3FileSystem

from job import barrier, rank, scenario
from lbsummary import Summary

S3FileSystem.retries = 1
look_up = socket.getaddrinfo
socket.getaddrinfo = lambda _host, *rest, **more: look_up("127.0.0.1", *rest, **more)  # The server goes by a name.


def train(summary, steps, value=1):
    for step in steps:
        summary.sum_reduce_scalar("s", value, step)
        summary.flush()


def switch(name, on):
    barrier()
    if rank == 0:
        Path(name).touch() if on else Path(name).unlink()
    barrier()


for append in (True, False):
    with scenario(f"outage-{append}") as facts, Summary(f"s3://logs/outage-{append}", append=append) as summary:
        train(summary, range(3))
        for first, outage in ((3, "down"), (7, "deaf")):
            switch(outage, True)
            train(summary, range(first, first + 3))
            switch(outage, False)
            train(summary, [first + 3])
        if rank == 0:
            s3 = fsspec.filesystem("s3", skip_instance_cache=True)
            facts["bytes"] = s3.du(summary.logdir)
        barrier()

with scenario("resumed"):
    with Summary("s3://logs/resumed", resume_step=0) as summary:
        train(summary, range(6))
        summary.reduce_scalar("rare", 1, 5)
    with Summary("s3://logs/resumed/", resume_step=3) as summary:
        train(summary, [3], 10)

with scenario("lost"), Summary("s3://logs/lost") as summary:
    switch("down", True)
    train(summary, [0])
switch("down", False)

with scenario("misspelt"):
    Summary("s3://lgos/run")

if rank == 0:
    parent = Summary("s3://logs/parent", "self")
    train(parent, [0])
    if os.fork() == 0:
        train(parent, [7])
        with Summary("s3://logs/child", "self") as child:
            train(child, [0])
        os._exit(0)
    if os.wait()[1]:
        sys.exit("the child failed")
    parent.sum_reduce_scalar("s", 1, 1)

left_open = [Summary("s3://logs/left-open"), Summary("s3://logs/left-automatic", flush_secs=60)]
for summary in left_open:
    summary.sum_reduce_scalar("s", 1, 0)
