from pathlib import Path

import pytest

LOADS = Path(__file__).resolve().parents[3] / "shared" / "data" / "expert-loads"


@pytest.fixture(scope="session")
def real_loads():
    if not LOADS.is_dir():
        pytest.skip("the recorded expert loads are not beside this checkout")
    return LOADS
