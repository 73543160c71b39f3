import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def public_data():
    if "DMETA_DATA" not in os.environ:
        pytest.skip("needs the public data and their reference values: set DMETA_DATA to their directory")
    return Path(os.environ["DMETA_DATA"])


def pytest_collection_modifyitems(items):
    """Run the tests that are mostly idle first, so that the others overlap with them."""
    items.sort(key=lambda item: "real_time_limit" not in item.name)
