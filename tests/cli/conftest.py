import json

import pytest

from supervisor.cli import main
from supervisor.testing import MockUpstream

_QUICK_RETRIES = "[retry]\nattempts = 2\nbackoff = 0.01\n"


@pytest.fixture
def serve(nursery, daemon, monkeypatch):
    """Starts a mock, and points commands at it: through a daemon, or by a config alone."""

    async def serve(*turns, via="daemon", extra=""):
        mock = MockUpstream(*turns)
        url = await nursery.start(mock.serve)
        extra = f"{extra.replace('$URL', url)}\n{_QUICK_RETRIES}"
        if via == "daemon":
            await daemon.start(url, extra)
        else:
            daemon.config.write_text(
                f'default = "mock"\n[upstreams.mock]\nurl = "{url}/v1"\nmodel = "m"\n{extra}'
            )
        monkeypatch.setenv("STREAMSUP_CONFIG", str(daemon.config))
        return mock

    return serve


@pytest.fixture(params=["daemon", "standalone"])
def via(request):
    return request.param


@pytest.fixture
def rehearse(tmp_path, capfd):
    """A dry run of `batch`, in this process. Gives its status, its report and its stderr."""

    def rehearse(name, content, *arguments, template="Say {text}"):
        path, out = tmp_path / name, tmp_path / "out"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        command = ["batch", str(path), "-o", str(out), "--dry-run", "--json", *arguments]
        status = main([*command, *(["-t", template] if template else [])], standalone_mode=False)
        assert not out.exists()
        report, err = capfd.readouterr()
        return status, json.loads(report or "null"), err

    return rehearse
