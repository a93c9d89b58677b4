import gc
import os
import re
import signal
import ssl
import tempfile
from pathlib import Path

import pytest
import trio
import trustme

from tests.harness import forking
from tests.harness.cluster import SERVER, Cluster, Valkey, kill
from tests.harness.daemon import Daemon


def pytest_configure():
    # A shell has its background jobs ignore Ctrl-C, and their children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Or each full collection goes through every test, and all the SDKs that they import.
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_starts(request, monkeypatch):
    monkeypatch.setattr(forking, "is_on", not request.node.get_closest_marker("real"))


@pytest.fixture
def home():
    """A scratch directory with a path short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="ssup", dir="/tmp") as directory:
        yield Path(directory)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path_factory):
    """Keep the developer's config, daemon, keys and proxies out of the tests."""
    for name in list(os.environ):
        if re.search(r"(?i)^STREAMSUP_(?!TEST)|_API_KEY$|^OLLAMA_HOST$|_proxy$|^OTEL_", name):
            monkeypatch.delenv(name)
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "nothing-here"))


@pytest.fixture
async def daemon(home):
    """A daemon that is not started yet. The test fails if it logs a traceback."""
    daemon = Daemon(home)
    try:
        yield daemon
    finally:
        if daemon.process is not None and daemon.process.returncode is None:
            with trio.CancelScope(shield=True):
                await daemon.stop(signal.SIGKILL)
    assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def has_valkey():
    if SERVER is None:
        lack = "neither valkey-server nor redis-server is installed"
        (pytest.fail if os.environ.get("STREAMSUP_TEST_ALL") else pytest.skip)(lack)


@pytest.fixture
async def valkey(has_valkey, home):
    valkey = Valkey(home / "valkey")
    try:
        yield await valkey.start()
    finally:
        await kill(valkey.process)


@pytest.fixture
async def cluster(home, valkey):
    """No daemon is started yet. The test fails if any logs a traceback."""
    cluster = Cluster(home, valkey)
    try:
        yield cluster
    finally:
        await cluster.close()
    for daemon in cluster.daemons:
        assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    """A server's context for 127.0.0.1, and the file of the authority that signed it."""
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    ca_file = tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(str(ca_file))
    return context, ca_file
