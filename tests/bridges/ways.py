"""Each way into the library, behind Trio's interface, so that one test can try them all."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import socket
import threading
import time

import trio
import uvloop

import supervisor
from tests.harness.daemon import PATIENCE
from tests.harness.streams import ONCE, upstream


class OnTrio:
    module, sleep = supervisor, staticmethod(trio.sleep)

    def run(self, main):
        return trio.run(main)

    def adapt(self, manager):
        return manager

    def sink(self, function):
        return function

    async def together(self, *functions):
        async with trio.open_nursery() as nursery:
            for function in functions:
                nursery.start_soon(function)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.002)

    def open(self, url, **settings):
        return self.adapt(self.module.open_supervisor(config_for(url, **settings)))

    def connect(self, path):
        return self.adapt(self.module.connect(path))


class OnAsyncio(OnTrio):
    module, sleep = supervisor.aio, staticmethod(asyncio.sleep)

    def __init__(self, new_loop):
        self.new_loop = new_loop

    def run(self, main):
        async def checked():
            problems = []
            asyncio.get_running_loop().set_exception_handler(lambda _, what: problems.append(what))
            value = await main()
            assert (asyncio.all_tasks(), problems) == ({asyncio.current_task()}, [])
            return value

        with asyncio.Runner(loop_factory=self.new_loop) as runner:
            return runner.run(checked())

    async def together(self, *functions):
        await asyncio.gather(*(function() for function in functions))


class InThreads(OnTrio):
    """Its coroutines block, and so run to their end in one step."""

    module = supervisor.sync

    async def sleep(self, seconds):
        time.sleep(seconds)  # noqa: ASYNC251

    def run(self, main):
        try:
            main().send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("it was suspended")

    def adapt(self, manager):
        return Awaited(manager)

    def sink(self, function):
        @functools.wraps(function)
        def sink(info, chunks):
            self.run(lambda: function(Awaited(info), Awaited(chunks)))

        return sink

    async def together(self, *functions):
        with concurrent.futures.ThreadPoolExecutor(len(functions)) as pool:
            list(pool.map(self.run, functions))


class Awaited:
    def __init__(self, plain):
        self._plain = plain

    def __getattr__(self, name):
        if not callable(value := getattr(self._plain, name)):
            return value

        async def call(*args, **fields):
            returned = value(*args, **fields)
            return Awaited(returned) if name == "submit" else returned

        if name in ("stream", "attach", "text", "batches"):
            return lambda *args, **fields: Awaited(value(*args, **fields))
        return call if name in ("complete", "submit", "request", "wait", "wait_for_end") else value

    async def __aenter__(self):
        return Awaited(self._plain.__enter__())

    async def __aexit__(self, *error):
        return self._plain.__exit__(*error)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self._plain:
            return item
        raise StopAsyncIteration


def new_eager_loop():
    loop = asyncio.new_event_loop()
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


LOOPS = {"asyncio": OnAsyncio(asyncio.new_event_loop), "uvloop": OnAsyncio(uvloop.new_event_loop)}
if hasattr(asyncio, "eager_task_factory"):
    LOOPS["eager asyncio"] = OnAsyncio(new_eager_loop)
WAYS = {"trio": OnTrio(), **LOOPS, "threads": InThreads()}


def config_for(url, **settings):
    return supervisor.Config(upstreams={"mock": upstream(url, **settings)}, retry=ONCE)


class Elsewhere:
    """Trio in another thread, for the servers."""

    @contextlib.contextmanager
    def running(self):
        async def main():
            self._token = trio.lowlevel.current_trio_token()
            async with trio.open_nursery() as self._nursery:
                started.set()
                await trio.sleep_forever()

        started, thread = threading.Event(), threading.Thread(target=trio.run, args=[main])
        thread.start()
        started.wait()
        try:
            yield self
        finally:
            self._token.run_sync_soon(self._nursery.cancel_scope.cancel)
            thread.join()

    def run(self, function, *args):
        done = concurrent.futures.Future()

        async def call():
            try:
                done.set_result(await function(*args))
            except Exception as error:
                done.set_exception(error)

        self._token.run_sync_soon(self._nursery.start_soon, call)
        return done.result()

    def serve(self, mock, context=None):
        return self.run(self._nursery.start, mock.serve, "127.0.0.1", 0, context)


def sockets_to(url):
    """How many this process holds right now."""
    address, count = ("127.0.0.1", int(url.rpartition(":")[2])), 0
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            borrowed = socket.socket(fileno=int(fd))
            try:
                count += borrowed.getpeername() == address
            finally:
                borrowed.detach()
    return count
