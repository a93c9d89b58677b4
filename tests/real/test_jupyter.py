"""Both bridges in a real kernel, with supervisors that stay open from cell to cell."""

import os
import sys

import pytest

from supervisor.testing import MockUpstream, say, stall
from tests.bridges.ways import Elsewhere
from tests.harness.daemon import PATIENCE

SET_UP = """
import asyncio, contextlib, signal, threading, trio, supervisor
from tests.bridges.ways import config_for, sockets_to

trio._core._thread_cache.IDLE_TIMEOUT = 0.01
url = {url!r}

def state():
    threads = {{t for t in threading.enumerate() if not t.name.startswith("Trio thread")}}
    return threads, signal.getsignal(signal.SIGINT), len(asyncio.all_tasks())
"""


@pytest.fixture
def kernel(home):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", connection_file=str(home / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env={"HOME": str(home), "PYTHONPATH": os.pathsep.join(sys.path)})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(PATIENCE)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_cells_and_the_stop_button(kernel):
    def cell(code):
        """What it prints, and the name of what it raises. It is interrupted if it prints "a"."""

        def on_output(message):
            shown.append(message["content"].get("text") or message["content"].get("ename", ""))
            if shown[-1] == "a":
                manager.interrupt_kernel()

        shown = []
        client.execute_interactive(
            code, output_hook=on_output, timeout=PATIENCE, stop_on_error=False
        )
        return "".join(shown).strip()

    def turn(request):
        return [say("a"), stall()] if b"stall" in request.body else "Hello"

    manager, client = kernel
    with Elsewhere().running() as elsewhere:
        assert cell(SET_UP.format(url=elsewhere.serve(MockUpstream(turn)))) == ""
        assert cell("before = state()") == ""
        opening = """
stack = contextlib.AsyncExitStack()
plain = stack.enter_context(supervisor.sync.open_supervisor(config_for(url)))
sup = await stack.enter_async_context(supervisor.aio.open_supervisor(config_for(url)))
"""
        assert cell(opening) == ""
        for _ in range(2):
            assert cell("print(plain.complete('Hi').text)") == "Hello"
            assert cell("print((await sup.complete('Hi')).text)") == "Hello"
            for a, name, error in [
                ("", "plain", "KeyboardInterrupt"),
                ("async ", "sup", "CancelledError"),
            ]:
                reading = f"""
{a}with {name}.stream("stall") as stream:
    {a}for text in stream.text():
        print(text, end="", flush=True)
"""
                assert cell(reading) == f"a{error}"
                said = cell(
                    f"print(stream.result.end.status, {name}.statistics().open_connections)"
                )
                assert said == "cancelled 0"
        assert cell("await stack.aclose();") == ""
        assert cell("print(state() == before, sockets_to(url))") == "True 0"
        assert cell("print(trio.lowlevel.in_trio_run())") == "False"
