"""An event loop for fsspec's drivers that, unlike fsspec's own, still works at exit and after a fork."""

import asyncio
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _LastingExecutor(ThreadPoolExecutor):
    """An executor that still works in `atexit`, where a driver may need one to look up a host's name."""

    def submit(self, function: Callable[..., _Result], /, *arguments: Any, **keywords: Any) -> Future[_Result]:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError:
            future = Future[_Result]()
            future.set_result(function(*arguments, **keywords))
            return future


def start_loop() -> asyncio.AbstractEventLoop:
    # Not epoll, whose state a forked child shares: closing its copy of a connection would make the parent deaf to it.
    loop = asyncio.SelectorEventLoop(selectors.PollSelector())
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="lbsummary"))
    threading.Thread(target=loop.run_forever, name="lbsummary storage", daemon=True).start()
    return loop
