"""Each rank starts children in every common way, which open a Summary, and then logs with the other ranks."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import warnings
from pathlib import Path


def child(name):
    sys.modules["torch"] = sys.modules.get("torch")  # tensorboardX would spend seconds importing it.
    sockets = [socket.socket(socket.AF_UNIX) for _ in range(20)]  # As in a kernel, one gets the number in PMI_FD.
    from lbsummary import Summary

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Summary(name, timeout=20) as summary:
            summary.sum_reduce_scalar("ranks", 1, 0)
    Path(f"{name}.json").write_text(json.dumps([str(warning.message) for warning in caught]))
    for one in sockets:
        one.close()


if __name__ == "__main__" and len(sys.argv) > 1:
    child(sys.argv[1])
elif __name__ == "__main__":
    from job import rank
    from lbsummary import Summary

    if rank == 1:
        subprocess.run([sys.executable, __file__, "subprocess"], check=True, timeout=60)
        assert os.system(f"{sys.executable} {__file__} shell") == 0  # This one inherits the launcher's socket.
        for method in ("fork", "spawn"):
            process = multiprocessing.get_context(method).Process(target=child, args=(method,))
            process.start()
            process.join(60)
    with Summary("job") as summary, Summary(f"self{rank}", "self") as own, Summary("world", "world") as world:
        for each in (summary, own, world):
            each.sum_reduce_scalar("ranks", 1, 0)
