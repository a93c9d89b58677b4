"""Draw docs/page.png: the real page in Chromium, on a real daemon that talks to the mock.

Run it from anywhere with the project's Python, and the extras `http` and `real`. It takes about
half a minute. Given a directory, it also saves every view there, wide and narrow, light and dark.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import trio
from selenium import webdriver

from supervisor.testing import (
    MockUpstream,
    http_error,
    ping,
    repeat,
    say,
    stall,
    think,
    usage,
    wait,
)

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "page.png"
WARM_UP = 13
KEYS = {
    "ops": "admin = true",
    "support": "budget = { day = 40 }",
    "research": "budget = { month = 900 }",
    "nightly": "",
}

CONFIG = """
default = "local"
daemon = {{ socket = "sock", state_dir = "state", drain = 0 }}
http = {{ listen = "127.0.0.1:0" }}
timeouts = {{ idle = 120, think = 120, first_token = 170 }}
retry = {{ backoff = 0.5, cooldown_after = 1000 }}

[upstreams]
local = {{ url = "{url}", model = "small", concurrency = 2, price = {{ input = 1, output = 2 }} }}
hosted = {{ url = ["{url}/a", "{url}/b"], model = "large", price = {{ input = 3, output = 15 }} }}
spare = {{ url = "{url}", model = "large", price = {{ input = 3, output = 15 }} }}
"""

THOUGHT = (
    "The failures began at the deploy, but only on two hosts. Those two have the older kernel. "
)
ANSWER = (
    "The outage came from a change to the connection pool, which the older kernel on two hosts "
    "did not support. Requests to those hosts waited for a connection until they timed out.\n\n"
)


def slowly(step, text, every):
    return step(*re.findall(r"\S+\s*", text), every=every)


def forever(step, rate):
    return [repeat(step("word "), every=1 / rate)]


# By label: its key, its upstream, its think budget, and what the mock does at each attempt.
LIVE = {
    "support-chat": ("support", "hosted", 120, [forever(say, 40)]),
    "proof-search": ("research", "hosted", 20, [forever(think, 30)]),
    "code-review": ("research", "hosted", 45, [[repeat(ping(), every=5)]]),
    "incident-report": ("ops", "hosted", 60, [
        [wait(1.5), http_error(503)],
        [wait(1), slowly(think, THOUGHT, 0.2), slowly(say, ANSWER, 0.2), stall()],
    ]),
    "weekly-digest": ("nightly", "local", 120, [forever(say, 18)]),
    "translation": ("support", "local", 120, [[say("Once upon"), stall()]]),
    "summaries": ("nightly", "spare", 120, [[http_error(429, headers={"Retry-After": "100"})]]),
    "backfill": ("nightly", "local", 120, [[stall()]]),
}  # fmt: skip
TURNS = {label: itertools.cycle(turns) for label, (*_, turns) in LIVE.items()}
PAST = {
    "answer": [say("Done."), usage(9000, 1100)],
    "long-answer": [say("Done."), usage(21000, 2400)],
    "bad-request": [http_error(400)],
    "too-slow": [stall()],
}


def play(request):
    label = request.json["messages"][0]["content"]
    if label in PAST:
        return PAST[label]
    return next(TURNS[label])


async def start(client, key, upstream, label, **timeouts):
    body = {"prompt": label, "label": label, "upstream": upstream, "timeouts": timeouts}
    reply = await client.post("/v1/streams", json=body, headers={"authorization": f"Bearer {key}"})
    return reply.raise_for_status().json()


def make_a_day(journal):
    """Copy the streams that have ended, and spread the copies over a day with a busy afternoon."""
    chance, now = random.Random(1), time.time()
    with contextlib.closing(sqlite3.connect(journal)) as db, db:
        own = "('n', 'id', 'created', 'ended', 'kept', 'bytes')"
        names = db.execute(f"SELECT name FROM pragma_table_info('streams') WHERE name NOT IN {own}")
        columns = ", ".join(name for (name,) in names)
        rows, weights = zip(
            *db.execute("SELECT n, iif(status = 'completed', 14, 1) FROM streams"), strict=True
        )
        times = sorted(now - 3600 * chance.triangular(-6, 27, 5) for _ in range(3000))
        for created in [moment for moment in times if moment < now - 10]:
            db.execute(
                f"INSERT INTO streams (id, created, ended, kept, bytes, {columns})"
                f" SELECT lower(hex(randomblob(8))), ?, ?, 0, 0, {columns}"
                " FROM streams WHERE n = ?",
                (created, created + chance.uniform(1, 9), *chance.choices(rows, weights)),
            )


def open_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ("--headless", "--disable-background-networking", "--hide-scrollbars"):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def photograph(browser, url, id, directory):
    def save(path, view, width, scheme, scale=1):
        def resize(height):
            size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)

        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        resize(600)
        browser.get(f"{url}/#{view}")
        time.sleep(0.6)
        resize(min(1500, max(600, browser.execute_script("return document.body.scrollHeight"))))
        browser.save_screenshot(path)

    browser.get(url)
    browser.find_element("id", "token").send_keys("ops\n")
    save(PICTURE, "live", 1200, "light", scale=1.5)
    if directory is None:
        return
    for view in ("live", f"stream?id={id}", "upstreams", "usage", "history", "sign-in"):
        if view == "sign-in":
            browser.find_element("id", "sign-out").click()
        for width, scheme in itertools.product((1200, 390), ("light", "dark")):
            save(
                Path(directory, f"{view.partition('?')[0]}-{width}-{scheme}.png"),
                view,
                width,
                scheme,
            )


async def main(browser, home, directory=None):
    async with MockUpstream(play).listen() as url, trio.open_nursery() as nursery:
        config = CONFIG.format(url=url)
        for key, settings in KEYS.items():
            config += (
                f'[keys.{key}]\nsha256 = "{hashlib.sha256(key.encode()).hexdigest()}"\n{settings}\n'
            )
        await trio.Path(home, "config.toml").write_text(config)
        serve = [sys.executable, "-m", "supervisor.cli", "serve", "--config", f"{home}/config.toml"]
        daemon = await nursery.start(
            functools.partial(trio.run_process, serve, stderr=subprocess.PIPE)
        )
        log = b""
        while not (found := re.search(rb"HTTP at (\S+)\n", log)):
            log += await daemon.stderr.receive_some() or sys.exit(log.decode())
        door = found[1].decode()
        async with httpx.AsyncClient(base_url=door, trust_env=False) as client:
            users = [
                ("support", "hosted"),
                ("support", "local"),
                ("research", "hosted"),
                ("research", "hosted"),
                ("nightly", "spare"),
            ]
            for (key, upstream), label in itertools.product(users, PAST):
                stream = await start(
                    client, key, upstream, label, total=0.2 if label == "too-slow" else 9
                )
                await client.get(stream["events_url"])
            make_a_day(f"{home}/state/journal.db")
            ids = {
                label: (await start(client, key, upstream, label, think=budget))["id"]
                for label, (key, upstream, budget, _) in LIVE.items()
            }
        await trio.sleep(WARM_UP)
        await trio.to_thread.run_sync(photograph, browser, door, ids["incident-report"], directory)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    with open_chromium() as browser, tempfile.TemporaryDirectory(dir="/tmp") as home:
        trio.run(main, browser, home, *sys.argv[1:])
