import pytest

from tests.reference.loading import load


@pytest.fixture
def values(request):
    """The reference file that the test module is named after."""
    return load(request.config, request.path.stem.removeprefix("test_"))
