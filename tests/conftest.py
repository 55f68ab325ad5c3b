import pytest

import minimr


@pytest.fixture(scope="session")
def processes():
    with minimr.Engine(workers=2) as engine:
        yield engine


@pytest.fixture
def inline():
    return minimr.Engine(workers=0)


@pytest.fixture(params=["inline", "processes"])
def engine(request):
    """Tests that take this are the suite that every back end must pass."""
    return request.getfixturevalue(request.param)
