import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("kit")

from kit.backends import BACKENDS  # noqa: E402

# The same examples on every run. `--hypothesis-profile=thorough` searches further, with fresh ones.
COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("thorough", max_examples=500, derandomize=False, **COMMON)
settings.register_profile("quick", max_examples=50, derandomize=True, **COMMON)
settings.load_profile("quick")


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Runs the test once on each back end, which stays forced until the test ends."""
    if reason := request.param.why_unavailable():
        pytest.skip(reason)
    with request.param.forced():
        yield request.param
