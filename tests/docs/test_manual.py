"""The manual's snippets run, its links lead somewhere, and it leaves nothing out."""

import os
import re
import sys
from pathlib import Path

import attrs
import pytest
import trio

import supervisor
from supervisor import config
from supervisor.chunks import CHUNK_TYPES
from supervisor.control.session import OPERATIONS
from supervisor.request import DEFAULT_TIMEOUTS
from supervisor.testing import MockUpstream, parse_script
from supervisor.wire.dialects import DIALECTS

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted(ROOT.glob("docs/*.md"))}
PAGES |= {f"../{name}": ROOT / name for name in ("README.md", "CHANGELOG.md")}


def snippets(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE
    )


def having(language):
    return [page for page in PAGES if snippets(page, language)]


def code_words(page):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", PAGES[page].read_text()))))


@pytest.mark.parametrize("page", having("python"))
async def test_python_snippets_run(page, daemon, nursery):
    url = await nursery.start(MockUpstream("The sky is blue.").serve)
    program = "\n".join(snippets(page, "python")).replace("http://127.0.0.1:11434", url)
    env = {"STREAMSUP_CONFIG": str(daemon.config), "STREAMSUP_TOKEN": "a-token-for-the-manual"}
    daemon.configure(url)
    if ":8642" in program:
        door = f'[upstreams.local]\nurl = "{url}/v1"\nmodel = "m"\n'
        door += '[http]\nlisten = "127.0.0.1:0"\ntoken_env = "STREAMSUP_TOKEN"'
        await daemon.start(url, door, env=env)
        program = program.replace(
            "http://127.0.0.1:8642", re.search(r"HTTP at (\S+)", daemon.log)[1]
        )
    done = await trio.run_process(
        [sys.executable, "-c", program], env=os.environ | env, capture_stderr=True, check=False
    )
    assert (done.returncode, done.stderr.decode()) == (0, "")


@pytest.mark.parametrize("page", having("toml"))
def test_toml_snippets_load(page, tmp_path):
    for snippet in snippets(page, "toml"):
        (tmp_path / "config.toml").write_text(snippet)
        assert supervisor.load_config(tmp_path / "config.toml").upstreams


def test_the_mocks_script_loads():
    [script] = snippets("testing.md", "json")
    assert len(parse_script(script)) == 3


def test_the_shipped_configs_comments_load(tmp_path):
    text = re.sub(r"^# (\w+ = |\[)", r"\1", (ROOT / "config.toml").read_text(), flags=re.MULTILINE)
    (tmp_path / "config.toml").write_text(text)
    loaded = supervisor.load_config(tmp_path / "config.toml")
    assert (loaded.timeouts, loaded.retry) == (DEFAULT_TIMEOUTS, supervisor.RetryPolicy())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_the_index_lists_every_page():
    index = PAGES["README.md"].read_text()
    assert [page for page in PAGES if f"({page})" not in index] == ["README.md", "../README.md"]


def test_every_config_key_is_documented():
    sections = [
        value for value in vars(config).values() if isinstance(value, type) and attrs.has(value)
    ]
    keys = {key for section in sections for key in attrs.fields_dict(section)}
    assert len(keys) > 50
    assert (keys | set(DIALECTS)) - code_words("configuration.md") == set()


def test_every_operation_chunk_and_field_is_documented():
    shapes = [supervisor.Request, supervisor.Usage, supervisor.Timings]
    fields = {name for shape in shapes for name in attrs.fields_dict(shape)}
    fields |= {name for chunk in CHUNK_TYPES.values() for name in chunk.__struct_fields__}
    assert {*OPERATIONS, *CHUNK_TYPES, *fields} - code_words("control-protocol.md") == set()
