import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import. `make test-gpu` sets it to 0.
os.environ.setdefault("MKL_NUM_THREADS", "1")  # Torch's idle threads would spin, and the tests share the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("launching", "reading")

from lbsummary import Summary  # noqa: E402
from lbsummary._base.notices import Notices  # noqa: E402
from reading import Log  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
SLOWEST = {"watch_ranks", "rank_faults", "examples", "environments", "triton_compiles"}
SLOWEST |= {"transformers", "lightning", "graph", "vitals", "step_styles"}


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


@pytest.fixture(autouse=True)
def forget_compiling():
    """Once a process has compiled anything, watch suspects that of each layer that does not run."""
    yield
    if utilities := sys.modules.get("torch._dynamo.utils"):
        utilities.counters.clear()


@pytest.fixture(autouse=True)
def keep_lightning_from_mpi(monkeypatch):
    """A Trainer starts MPI just to ask for the job's size, and MPI may end the process that the other tests share."""
    for package in ("lightning.fabric", "lightning_fabric"):
        if environments := sys.modules.get(f"{package}.plugins.environments"):
            monkeypatch.setattr(environments.MPIEnvironment, "detect", staticmethod(lambda: False))


@pytest.fixture(autouse=True)
def let_bugs_through(request, monkeypatch):
    """A guard turns an unforeseen error into a warning, which a test may ignore. Mark a test of that as `guarded`."""

    def fail(_notices, _topic, _consequence, error):
        errors.append(error)  # A background thread, or a second guard, may yet swallow it.
        raise error

    errors = []
    if request.node.get_closest_marker("guarded") is None:
        monkeypatch.setattr(Notices, "failed", fail)
    yield
    assert errors == []


@pytest.fixture
def summary(tmp_path):
    with Summary(tmp_path / "log") as opened:
        yield opened


@pytest.fixture
def written(summary):
    """Closes the summary and reads it back."""

    def read():
        summary.close()
        return Log(summary.logdir)

    return read


@pytest.fixture(params=["numba", "numpy"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("LBSUMMARY_KERNEL", request.param)
    return request.param


@pytest.fixture
def accelerator(monkeypatch):
    """CPU tensors take the path of an accelerator's."""
    monkeypatch.setenv("LBSUMMARY_KERNEL", "torch")


@pytest.fixture(params=["host", "device"])
def anywhere(request):
    if request.param == "device":
        request.getfixturevalue("accelerator")
