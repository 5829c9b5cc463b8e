import os

# Test processes run side by side, and OpenMP processes that share cores slow each other badly.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import functools
import http.server
import logging
import threading

import pytest

import senet_gluon
from senet_gluon.errors import FallbackWarning
from senet_gluon.models.initialization import reseed


@pytest.fixture(autouse=True)
def seeded():
    reseed(0)


@pytest.fixture(autouse=True)
def fail_on_unexpected_fallback(request):
    """A fallback gives correct results, so only this shows that the optimized path ran."""
    fallbacks, handler = [], logging.Handler()
    handler.emit = lambda record: isinstance(record.msg, FallbackWarning) and fallbacks.append(record.msg)
    logging.getLogger("senet_gluon").addHandler(handler)
    yield
    logging.getLogger("senet_gluon").removeHandler(handler)
    marker = request.node.get_closest_marker("fallback")
    if marker is None:
        assert not fallbacks
    elif marker.args:
        assert len(fallbacks) == marker.args[0]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run directory of the default model, briefly trained on the sample."""
    return senet_gluon.train(epochs=2, ctx="cpu", out=tmp_path_factory.mktemp("trained") / "run")[1]


@pytest.fixture(scope="session")
def hub():
    """The name of a real checkpoint. Tests that need it are skipped where there is no hub."""
    name = "timm/resnet18.a1_in1k"
    try:
        senet_gluon.load(name)
    except senet_gluon.SenetError as error:
        if "Can't download" not in str(error):
            raise
        pytest.skip("no model hub")
    return name


@pytest.fixture
def server(tmp_path):
    """A directory, and the loopback address that serves it."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()
