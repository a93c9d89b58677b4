"""The page at `/`, in Chromium."""

import itertools
import json
import signal

import pytest
import trio

from supervisor.testing import cut, http_error, repeat, say, stall, think, usage, wait
from tests.gateway.conftest import door  # noqa: F401
from tests.gateway.door import TOKEN
from tests.gateway.test_keys import key, reload, start
from tests.harness.daemon import eventually
from tests.real.programs import open_chromium

# ruff: noqa: F811 (a test's argument names the imported fixture)

TAB, ENTER, ESCAPE, LEFT = "\ue004", "\ue007", "\ue00c", "\ue012"
MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


class Tab:
    """Works the page by keyboard alone."""

    def __init__(self, driver):
        self.driver = driver

    async def run(self, script, *arguments):
        return await trio.to_thread.run_sync(self.driver.execute_script, script, *arguments)

    async def open(self, url, token=TOKEN):
        await trio.to_thread.run_sync(self.driver.get, url)
        await self.press(token, ENTER)

    async def press(self, *keys):
        await trio.to_thread.run_sync(lambda: self.driver.switch_to.active_element.send_keys(*keys))

    async def focused(self):
        return await self.run("const e = document.activeElement; return e.ariaLabel ?? e.innerText")

    async def choose(self, name):
        for _ in range(30):
            if (await self.focused()).startswith(name):
                return await self.press(ENTER)
            await self.press(TAB)
        pytest.fail(f"the Tab key does not reach {name}")

    async def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
        return [" ".join(text.split()) for text in await self.run(script, selector)]

    async def wait_for(self, selector, part):
        async def is_shown():
            return any(part in text for text in await self.texts(selector))

        await eventually(is_shown)

    async def resize(self, width):
        size = {"width": width, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        command = "Emulation.setDeviceMetricsOverride"
        await trio.to_thread.run_sync(self.driver.execute_cdp_cmd, command, size)


@pytest.fixture(scope="module")
def chromium():
    with open_chromium() as driver:
        yield driver


@pytest.fixture
def tab(chromium):
    """The test fails if a script does, or the content security policy has to refuse anything."""
    yield Tab(chromium)
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
    log = chromium.get_log("browser")
    assert [entry for entry in log if entry["source"] not in ("network", "recommendation")] == []


async def test_a_key_signs_in_watches_its_own_stream_and_cancels_it(tab, door):
    await door.open([repeat(think("hm "), every=0.05)], http=key("ann") + key("bob"))
    await tab.open(door.url, "a-guess")
    await tab.wait_for("#refusal", "not known")
    await tab.press("token-of-ann", ENTER)
    await tab.wait_for("main", "No stream is live")

    await start(door, "bob", label="of-bob")
    await start(door, "ann", label="of-ann", timeouts={"think": 150})
    await tab.wait_for("tbody tr", "thinking")
    [row] = await tab.texts("tbody tr")
    assert row.startswith("of-ann")
    assert "of 150 s" in row

    await tab.choose("Cancel of-ann")
    await tab.press(ESCAPE)
    # The focus outlasts the redrawing.
    await start(door, "ann", label="another")
    await tab.wait_for("tbody tr", "another")
    assert (await tab.focused()).startswith("Cancel of-ann")
    await tab.press(ENTER)
    await tab.choose("Cancel stream")
    await eventually(lambda: (len(door.mock.requests), door.mock.active) == (3, 2))
    await tab.choose("History")
    await tab.wait_for("tbody tr", "cancelled client")

    urls = await tab.run("return performance.getEntries().map((entry) => entry.name)")
    urls = [url for url in [*urls, await tab.run("return location.href")] if "://" in url]
    assert len(urls) > 10
    assert [url for url in urls if "token-of" in url or not url.startswith(door.url)] == []

    await reload(door, http=key("bob"))
    await tab.wait_for("#refusal", "may have been removed")
    assert "of-ann" not in await tab.run("return document.body.textContent")
    assert await tab.run("return sessionStorage.length + localStorage.length") == 0


async def test_markup_stays_text_in_every_view_and_nothing_overflows_a_phone(tab, door):
    await door.open(
        [think("First thought."), "A false start", cut()],
        [wait(0.1), think(MARKUP), wait(0.1), say(MARKUP, "x" * 300), wait(0.1), usage(2000, 1000)],
        [http_error(400, body=MARKUP)],
        [stall()],
        extra="price = { input = 1000, output = 1000 }",
    )
    ids = []
    for upstream in ("mock", "anthropic"):
        started = await door.detach(prompt=MARKUP, label=MARKUP, model=MARKUP, upstream=upstream)
        ids.append(started["id"])
        await door.daemon.read(op="attach", id=ids[-1])
    await door.detach(label=MARKUP + "W" * 150)

    async def visit(view, selector, text):
        await tab.run("location.hash = arguments[0]", view)
        await tab.wait_for(selector, text)
        assert await tab.texts("main img, main script") == []
        overflow = "return [...document.querySelectorAll('html, .card')].some("
        assert not await tab.run(overflow + "(e) => e.scrollWidth > e.clientWidth)"), view

    await tab.resize(360)
    await tab.open(door.url)
    await visit("live", "tbody", MARKUP)
    await visit("history", "tbody", "completed")
    await visit("upstreams", "main", "Replica 0")
    await visit(f"stream?id={ids[1]}", ".detail", "<img src=x")
    await visit("stream?id=../usage", "main", "no stream of yours")
    await visit(f"stream?id={ids[0]}", "[data-key=Answer]", MARKUP)
    assert await tab.texts("main h1, details[open] pre") == [MARKUP, MARKUP, MARKUP + "x" * 300]
    lanes = await tab.texts(".timeline li")
    assert [lane.split()[-1] for lane in lanes[1:]] == ["truncated", "completed"]
    stages = "return [...document.querySelectorAll('li:last-child i')].map((i) => i.dataset.tone)"
    last = (await door.daemon.ask(op="show", id=ids[0]))["end"]["timeline"][-1]
    times = itertools.pairwise([0, last["first_token"], last["first_answer"], last["duration"]])
    names = ("connecting", "thinking", "answering")
    long_enough = [name for name, (a, b) in zip(names, times, strict=True) if b - a > 0.01]
    assert long_enough
    assert set(long_enough) <= set(await tab.run(stages))
    await visit("usage?by=model", ".legend", MARKUP)
    await tab.resize(1200)


async def test_usage_is_plotted_and_an_unknown_cost_is_not_zero(tab, door):
    price = "price = { input = 1000, output = 1000 }"
    await door.open(
        [say("a"), usage(2000, 1000)], extra=price, http=key("ann", "budget.month = 50")
    )
    for headers, model in [({}, "mock"), ({"authorization": "Bearer token-of-ann"}, "mock")] * 2:
        await door.chat(headers, model=model)
    await door.chat(model="anthropic")
    await tab.open(f"{door.url}/#usage?range=30d")
    await tab.wait_for(".tiles", "$12.00 + and 1 stream of unknown cost")
    await tab.wait_for(".budgets", "of $50.00")
    assert sorted(await tab.texts(".plot:first-child .legend span")) == ["ann $6.00", "http $6.00"]

    await tab.choose("Model")
    await tab.wait_for("thead", "Model")
    await tab.run("location.hash = 'usage?range=30d&by=upstream'")
    await tab.wait_for(".legend", "anthropic unknown")
    await tab.choose("mock")
    await tab.wait_for(".legend", "Completed 4")
    # The columns add up to $12 on the plot's own scale.
    [top, *_] = await tab.texts(".scale span")
    heights = await tab.run(
        "return [...document.querySelectorAll('.plot:first-child .column > i')].map("
        "(i) => i.offsetHeight / i.parentNode.offsetHeight)"
    )
    assert sum(heights) * float(top[1:]) == pytest.approx(12, rel=0.02)
    await tab.run("document.querySelector('.column[tabindex=\"0\"]').focus()")
    today = await tab.focused()
    await tab.press(LEFT)
    assert "UTC" in today != await tab.focused()


async def test_it_carries_on_when_the_daemon_is_killed_and_restarted(tab, door):
    words = [f"word{number} " for number in range(10)]
    await door.open([say("Hello"), stall()], [say(*words, every=0.05)], extra="concurrency = 1")
    first, second = await door.detach(label="first"), await door.detach(label="second")
    await tab.open(f"{door.url}/#stream?id={first['id']}")
    await tab.wait_for("[data-key=Answer]", "Hello")
    await tab.run("location.hash = arguments[0]", f"stream?id={second['id']}")
    await tab.wait_for(".title", "second queued")

    door.configure(listen=f"127.0.0.1:{door.port}")
    await door.daemon.stop(signal.SIGKILL)
    await tab.wait_for("#notice", "cannot be reached")
    await door.daemon.start()
    await tab.wait_for(".title", "completed")
    await tab.wait_for("[data-key=Answer]", "word9")
    assert await tab.texts("#notice, details[open] pre") == ["", "".join(words).strip()]
    await tab.run("history.back()")
    await tab.wait_for(".title", "first failed interrupted")


async def test_one_of_ten_thousand_live_streams_is_found_and_cancelled(tab, door):
    await door.open([say("a"), stall()], extra="concurrency = 200")

    async def submit(numbers):
        requests = [
            {"op": "submit", "prompt": "Hi", "detach": True, "label": f"job-{n}"} for n in numbers
        ]
        async with door.daemon.connect() as connection:
            await connection.stream.send_all(
                "".join(json.dumps(r) + "\n" for r in requests).encode()
            )
            for _ in numbers:
                assert (await connection.receive())["type"] == "accepted"

    async with trio.open_nursery() as nursery:
        for first in range(100):
            nursery.start_soon(submit, range(first, 10_000, 100))
    await tab.open(door.url)
    await tab.wait_for(".tiles", "Running 200 Queued 9,800")
    assert len(await tab.texts("tbody tr")) == 100
    await tab.wait_for("main", "Search to find any other")

    await tab.press(TAB)
    await tab.press("JOB-9999")
    await tab.wait_for("tbody tr:only-child", "job-9999")
    await tab.choose("Cancel job-9999")
    await tab.choose("Cancel stream")
    await tab.wait_for("main", "No live stream matches")
    await tab.wait_for(".tiles", "Queued 9,799")
    await tab.run("document.querySelector('nav a').focus()")
    await tab.press(ENTER)
    await tab.wait_for("main", "Search to find any other")
    assert await tab.run("return document.querySelector('main input').value") == ""
