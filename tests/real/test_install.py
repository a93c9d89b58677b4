"""The product works where it is installed, away from this checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        [target] = tmp_path.glob("*.whl")
        with zipfile.ZipFile(target) as wheel:
            assert {"supervisor/py.typed", "supervisor/gateway/static/index.html"} <= set(
                wheel.namelist()
            )
    elif (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run("venv/bin/pip", "install", target, cwd=tmp_path)
    output = run("venv/bin/streamsup", "demo", cwd=tmp_path)
    assert "Sockets left open: 0 of 8" in output
