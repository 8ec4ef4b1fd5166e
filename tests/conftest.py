import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("kit")

from kit.backends import BACKENDS, Backend  # noqa: E402

if Backend("triton") in BACKENDS:
    from kit.interpreter import speed_up

    speed_up()

# The same examples on every run. `--hypothesis-profile=thorough` searches further, with fresh ones.
COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("thorough", max_examples=500, derandomize=False, **COMMON)
settings.register_profile("quick", max_examples=50, derandomize=True, **COMMON)
settings.register_profile("interpreted", max_examples=6, derandomize=True, **COMMON)
settings.load_profile("interpreted" if Backend("triton") in BACKENDS else "quick")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", help="run the tests of back ends on this one; repeatable")
    parser.addoption("--share", default="1/1", metavar="K/N", help="run every Nth test, from the Kth")


def pytest_collection_modifyitems(config, items):
    first, step = map(int, config.getoption("share").split("/"))
    items[:] = items[first - 1 :: step]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        named = {str(backend): backend for backend in BACKENDS}
        chosen = metafunc.config.getoption("backend") or list(named)
        if missing := set(chosen) - set(named):
            raise pytest.UsageError(f"--backend must be among {list(named)} here, got {sorted(missing)}")
        metafunc.parametrize("backend", [named[name] for name in chosen], ids=str, indirect=True)


@pytest.fixture
def backend(request):
    """Runs the test once on each back end, which stays forced until the test ends."""
    if reason := request.param.why_unavailable():
        pytest.skip(reason)
    if request.param.emulated and request.node.get_closest_marker("large"):
        pytest.skip("too large to emulate")
    with request.param.forced():
        yield request.param
