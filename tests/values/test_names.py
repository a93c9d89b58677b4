"""The public names. Adding one is easy; taking one away breaks somebody."""

import pickle
import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest

import supervisor
from supervisor.chunks import unpack

PUBLIC = """
    open_supervisor run_supervisor connect load_config register_dialect
    Supervisor Client Stream Handle Chunks StreamInfo Statistics Request Result
    Config Upstream Timeouts RetryPolicy Limits Price Dialect Call Post
    Chunk Text Reasoning Refusal ToolDelta ToolCall Citation Opaque Raw Retry Gap End
    Usage Timings AttemptRecord
    SupervisorError StreamError Refused BadRequest ConfigError DaemonUnavailable
"""

SUPERVISORDS = "events http options states process loggers compat web datatypes tests"


def test_the_public_names():
    assert sorted(supervisor.__all__) == sorted(PUBLIC.split()) == dir(supervisor)
    assert all(getattr(supervisor, name) for name in supervisor.__all__)
    assert not hasattr(supervisor, "no_such_name")


def test_no_module_shares_a_name_with_one_of_supervisords():
    ours = {module.name for module in pkgutil.iter_modules(supervisor.__path__)}
    assert "core" in ours and ours.isdisjoint(SUPERVISORDS.split())


def test_no_two_classes_share_a_name():
    sources = [path.read_text() for path in Path(supervisor.__path__[0]).rglob("*.py")]
    names = Counter(re.findall(r"^class (\w+)", "\n".join(sources), re.MULTILINE))
    assert names["Supervisor"] == max(names.values()) == 1, names.most_common(3)


def test_text_is_frozen_however_it_was_made():
    [made] = unpack(["Hi"], 4)
    assert (made, hash(made), made.type) == (
        supervisor.Text(5, "Hi"),
        hash(supervisor.Text(5, "Hi")),
        "text",
    )
    assert pickle.loads(pickle.dumps(made)) == made
    with pytest.raises(AttributeError):
        made.text = "changed"
