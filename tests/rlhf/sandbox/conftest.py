import pytest

from tests.rlhf.sandbox.boxes import fusion_server, require


@pytest.fixture(params=["bubblewrap", "landlock"])
def backend(request):
    return require(request.param)


@pytest.fixture(params=["bubblewrap", "landlock", "server"])
def any_backend(request):
    if request.param != "server":
        yield require(request.param)
    else:
        with fusion_server() as server:
            yield server.url
