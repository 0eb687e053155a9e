"""torchrun, with ranks that are forked after a module is imported. That saves each of them seconds.

python forking_torchrun.py MODULE [torchrun's arguments]
"""

import importlib
import runpy
import signal
import sys

from torch.distributed import run


def run_rank(*arguments):
    """A forked rank would keep the launcher's signal handlers."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.argv = list(arguments)
    runpy.run_path(arguments[0], run_name="__main__")


importlib.import_module(sys.argv[1])
run.run_script_path = run_rank
run.main(["--start-method", "fork", "--run-path", *sys.argv[2:]])
