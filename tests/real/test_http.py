"""The HTTP door with programs that are not ours: `llm`, Chromium, and a real model."""

import contextlib
import functools
import http.server
import itertools
import json
import os
import signal
import threading
from pathlib import Path

import openai
import pytest
import trio

from supervisor.testing import cut, repeat, say, stall, think
from tests.gateway.conftest import door  # noqa: F401
from tests.gateway.door import CHAT, TOKEN, events
from tests.gateway.sdks import open_sdks
from tests.harness.daemon import eventually
from tests.real.programs import open_chromium, program

# ruff: noqa: F811 (a test's argument names the imported fixture)

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


async def run_llm(door, model, *arguments):
    models = [
        {
            "model_id": "door",
            "model_name": model,
            "api_base": f"{door.url}/v1",
            "api_key_name": "door",
        }
    ]
    (door.daemon.home / "extra-openai-models.yaml").write_text(json.dumps(models))
    (door.daemon.home / "keys.json").write_text(json.dumps({"door": TOKEN}))
    return await trio.run_process(
        [program("llm"), "-m", "door", *arguments],
        env=os.environ | {"LLM_USER_PATH": str(door.daemon.home)},
        capture_stdout=True,
        capture_stderr=True,
        check=False,
    )


async def test_llm(door):
    await door.open(*[[say("Hel", "lo")]] * 3, ["Half", cut()])
    for arguments in ([], ["--no-stream"], ["--continue"]):
        done = await run_llm(door, "anthropic", *arguments, "Hi")
        assert (done.returncode, done.stdout) == (0, b"Hello\n"), done.stderr
    assert len(door.mock.requests[-1].json["messages"]) == 3
    done = await run_llm(door, "anthropic", "Hi")
    assert done.returncode == 1
    assert b"ended before the model had finished" in done.stderr


@pytest.fixture(params=[("openai", "/v1"), ("ollama", "")], ids=lambda param: param[0])
async def real_door(request, ollama, tap, door):
    dialect, path = request.param
    table = f'dialect = "{dialect}"\nurl = "{tap.url}{path}"\nmodel = "{ollama.model}"'
    await door.open(["Unused"], extra=f"[upstreams.real]\n{table}")
    return door


async def test_a_real_model_through_the_sdk_llm_and_curl(real_door, tap):
    fields = {"model": "real", "messages": QUESTION, "temperature": 0, "max_tokens": 30}
    whole = await real_door.sdk(lambda client: client.chat.completions.create(**fields))
    assert whole.choices[0].message.content == tap.said
    assert 0 < whole.usage.completion_tokens <= 30

    chunks = await real_door.sdk(lambda c: list(c.chat.completions.create(**fields, stream=True)))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == tap.said

    options = ["-o", "temperature", "0", "-o", "max_tokens", "30"]
    done = await run_llm(real_door, "real", *options, QUESTION[0]["content"])
    assert done.stdout.decode() == tap.said + "\n"

    body = json.dumps(fields | {"stream": True})
    curl = [program("curl"), "-sSN", "--oauth2-bearer", TOKEN, "-d", body, real_door.url + CHAT]
    *chunks, last = events((await trio.run_process(curl, capture_stdout=True)).stdout.decode())
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == tap.said
    assert last == "[DONE]"

    with pytest.raises(openai.BadRequestError, match="not found"):
        missing = fields | {"model": "real/missing"}
        await real_door.sdk(lambda client: client.chat.completions.create(**missing))


class Page:
    def __init__(self, driver, origin):
        self.driver = driver
        self.origin = origin
        self.cors = f'cors_origins = ["{origin}"]'

    async def ask(self, url, token=TOKEN):
        def fill_in():
            self.driver.get(f"{self.origin}/browser.html")
            for id, text in {"door": url, "token": token, "prompt": "Tell me a story."}.items():
                self.driver.find_element("id", id).clear()
                self.driver.find_element("id", id).send_keys(text)

        await trio.to_thread.run_sync(fill_in)
        await self.click("ask")

    async def click(self, id):
        await trio.to_thread.run_sync(lambda: self.driver.find_element("id", id).click())

    async def text(self, id):
        script = "return document.getElementById(arguments[0]).textContent"
        return await trio.to_thread.run_sync(self.driver.execute_script, script, id)

    async def wait_for(self, id, part):
        async def shown():
            return part in await self.text(id)

        await eventually(shown)


@pytest.fixture(scope="module")
def page():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=EXAMPLES)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        open_chromium() as driver,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Page(driver, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


async def serve_flaky_link(nursery, port, requests):
    """A relay to `port` that drops each connection after 1,500 bytes, wherever that falls."""

    async def upward(client, server):
        async for data in client:
            requests.append(bytes(data))
            await server.send_all(data)

    async def relay(client):
        with contextlib.suppress(ExceptionGroup):
            async with await trio.open_tcp_stream("127.0.0.1", port) as server:
                async with trio.open_nursery() as both:
                    both.start_soon(upward, client, server)
                    room = None
                    async for data in server:
                        room = 1500 if b"text/event-stream" in data else room
                        await client.send_all(data[:room])
                        if room is not None and (room := room - len(data)) <= 0:
                            break
                    both.cancel_scope.cancel()

    (listener,) = await nursery.start(functools.partial(trio.serve_tcp, host="127.0.0.1"), relay, 0)
    return f"http://127.0.0.1:{listener.socket.getsockname()[1]}"


async def test_the_page_loses_and_repeats_nothing_over_dropped_connections(page, door, nursery):
    words, requests = [f"word{number} " for number in range(60)], []
    await door.open([say(*words, every=0.03)], http=page.cors)
    await page.ask(await serve_flaky_link(nursery, door.port, requests))
    await page.wait_for("status", "completed")
    assert await page.text("answer") == "".join(words)
    assert b"".join(requests).lower().count(b"last-event-id: ") >= 2


async def test_the_page_honours_a_discard_and_shows_markup_as_text(page, door, tmp_path):
    markup = "<script>document.title = 'run'</script>\n<img src=x onerror=\"document.title='run'\">"
    await door.open(
        [think("First thought."), "A false start", cut()],
        [think("<b>Second</b> thought."), markup],
        http=page.cors,
    )
    await page.ask(door.url)
    await page.wait_for("status", "completed")
    page.driver.save_screenshot(tmp_path / "page.png")
    assert await page.text("answer") == markup
    assert await page.text("reasoning") == "<b>Second</b> thought."
    assert page.driver.find_elements("css selector", "#answer *, #reasoning *") == []
    assert page.driver.title == "stream-supervisor"


async def test_the_page_stops_a_stream_and_reports_a_bad_token(page, door):
    await door.open([repeat("and on ", every=0.02)], http=page.cors)
    await page.ask(door.url, token="wrong")
    await page.wait_for("status", "Authorization")
    await page.ask(door.url)
    await page.wait_for("answer", "and on and on")
    await page.click("stop")
    await page.wait_for("status", "cancelled")
    await eventually(lambda: door.mock.open_connections == 0)


async def test_the_page_gets_the_end_after_a_crash(page, door):
    await door.open(["Once upon", stall()], http=page.cors)
    await page.ask(door.url)
    await page.wait_for("answer", "Once upon")
    await door.daemon.stop(signal.SIGKILL)
    door.configure(http=page.cors, listen=f"127.0.0.1:{door.port}")
    await door.daemon.start()
    await page.wait_for("status", "failed")
    assert await page.text("answer") == "Once upon"


async def test_a_real_model_through_each_door_and_each_of_its_dialects(ollama, door):
    paths = {"anthropic": "", "openai-responses": "/v1", "openai": "/v1", "ollama": ""}
    tables = [
        f'[upstreams.real-{dialect}]\ndialect = "{dialect}"\nurl = "{ollama.url}{path}"\n'
        f'model = "{ollama.model}"\n'
        for dialect, path in paths.items()
    ]
    await door.open(["Unused"], extra="".join(tables))
    limits = {"messages": {"max_tokens": 12}, "responses": {"max_output_tokens": 12}}
    async with open_sdks(door.url, TOKEN) as ask:
        for (name, limit), dialect in itertools.product(limits.items(), paths):
            fields = {"extra_body": {"temperature": 0}, **limit}
            streamed = await ask(name, f"real-{dialect}", QUESTION, **fields)
            whole = await ask(name, f"real-{dialect}", QUESTION, stream=False, **fields)
            assert "Paris" in whole.text and whole.text == streamed.text, (name, dialect)
            assert 0 < streamed.usage[1] <= 12 and whole.usage[0] > 5
        history = [*QUESTION, *streamed.turn, {"role": "user", "content": "And of Italy?"}]
        assert (await ask("responses", "real-openai-responses", history, **fields)).text
        asked = {"model": "real-anthropic", "messages": QUESTION}
        count = await door.request("POST", "/v1/messages/count_tokens", json=asked)
        assert count.json()["input_tokens"] > 0
