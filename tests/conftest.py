import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("launching", "reading")

from lbsummary import Summary  # noqa: E402
from lbsummary._measure import host, numpy_kernel, tensors  # noqa: E402
from reading import Log  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
    if request.param == "numpy":
        monkeypatch.setattr(host, "_best_kernel", lambda: (numpy_kernel, "hidden"))
    assert host.kernel_status()[0] == request.param
    return request.param


@pytest.fixture
def accelerator(monkeypatch):
    """CPU tensors take the path of an accelerator's."""
    monkeypatch.setattr(tensors, "_HOST_DEVICES", ())


@pytest.fixture(params=["host", "device"])
def anywhere(request):
    if request.param == "device":
        request.getfixturevalue("accelerator")
