"""Three daemons work through detached streams, while nodes and the store fail in every way.

python -m tests.cluster.ordeal FIRST_SEED SEEDS
"""

import contextlib
import json
import math
import random
import re
import select
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import trio

from tests.harness.cluster import Cluster, Valkey, Wire, kill
from tests.harness.servers import serve

STREAMS = 2000
LEASE = 2
CONCURRENCY = 60
WORDS = 4
SETTINGS = f"concurrency = {CONCURRENCY}\n[retry]\nattempts = 100\nbackoff = 0.05\n"

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n"
_TAIL = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
_GONE = (OSError, trio.BrokenResourceError, TypeError)


class Witness:
    """An upstream that knows which node asks, and words each attempt's answer differently."""

    def __init__(self, word_time):
        self.attempts, self.faults, self.peak = Counter(), [], 0
        # For each node, until when the sockets that it opens are those of a paused node.
        self.paused_until = Counter()
        self._word_time = word_time
        # Each socket's prompt, its node, and when it was opened.
        self._open = {}

    async def answer(self, stream):
        data, opened = b"", trio.current_time()
        while not (prompt := re.search(rb'"content":"(\w+)"', data)):
            if not (more := await stream.receive_some()):
                return
            data += more
        prompt, node = prompt[1].decode(), int(re.search(rb"x-node: (\d)", data)[1])
        self.attempts[prompt] += 1
        attempt = self.attempts[prompt]
        self._open[stream.socket] = prompt, node, opened
        try:
            self._check(prompt)
            await stream.send_all(_HEAD)
            for n in range(WORDS):
                event = {"choices": [{"delta": {"content": f"{prompt}.{attempt}.{n} "}}]}
                await stream.send_all(b"data: %b\n\n" % json.dumps(event).encode())
                await trio.sleep(self._word_time(prompt))
        finally:
            del self._open[stream.socket]
        await stream.send_all(_TAIL)

    def _check(self, prompt):
        poll = select.poll()
        for sock in self._open:
            poll.register(sock, select.POLLRDHUP)
        closed = {fd for fd, _ in poll.poll(0)}
        live = [
            asked
            for sock, (asked, node, opened) in self._open.items()
            if sock.fileno() not in closed and opened > self.paused_until[node]
        ]
        self.peak = max(self.peak, len(live))
        if live.count(prompt) > 1:
            self.faults.append(f"{prompt} was sent by two live nodes at once")


class Ordeal:
    def __init__(self, seed, cluster, wires, witness):
        self.chance = random.Random(seed)
        self.cluster, self.wires, self.witness = cluster, wires, witness
        self.nodes = cluster.daemons
        self.ids, self.followed = {}, {}

    async def kill(self, n):
        await self.nodes[n].stop(signal.SIGKILL)
        await trio.sleep(self.chance.uniform(0, LEASE))
        await self.nodes[n].start()

    async def drain(self, n):
        assert await self.nodes[n].stop() == 0
        await self.nodes[n].start()

    async def pause(self, n):
        self.witness.paused_until[n] = math.inf
        self.nodes[n].process.send_signal(signal.SIGSTOP)
        await trio.sleep(self.chance.uniform(1.2, 1.5) * LEASE)
        self.nodes[n].process.send_signal(signal.SIGCONT)
        # It may send what it had in hand before it looks at the time.
        self.witness.paused_until[n] = trio.current_time() + 0.5

    async def cut(self, n, silently=True, leases=1.5):
        self.wires[n].cut(silently=silently)
        await trio.sleep(self.chance.uniform(0.8, 1) * leases * LEASE)
        self.wires[n].mend()

    async def blip(self, n):
        for _ in range(10):
            await self.cut(n, silently=False, leases=0.01)
            await trio.sleep(0.15)

    async def restart_store(self, n, leases=0.1):
        await self.cluster.valkey.stop()
        await trio.sleep(leases * LEASE)
        await self.cluster.valkey.start()

    async def lose_store(self, n):
        await self.restart_store(n, leases=1.1)

    async def make_trouble(self, rounds):
        of_nodes = [self.kill, self.drain, self.pause, self.cut, self.blip]
        for _ in range(rounds):
            faults = [*of_nodes, self.restart_store, self.lose_store]
            self.chance.shuffle(faults)
            for fault in faults:
                first, second = self.chance.sample(range(3), 2)
                await trio.sleep(self.chance.uniform(0.3, 1))
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(fault, first)
                    if self.chance.random() < 0.5:
                        nursery.start_soon(self.chance.choice([self.blip, self.pause]), second)

    async def submit(self, prompt):
        """To one node after another, until one says that it is accepted."""
        fields = {"prompt": prompt, "detach": True, "idempotency_key": prompt}
        while prompt not in self.ids:
            with contextlib.suppress(*_GONE), trio.move_on_after(0.5):
                reply = await self.chance.choice(self.nodes).ask(op="submit", **fields)
                if reply["type"] == "accepted":
                    self.ids[prompt] = reply["id"]
                    return
                assert reply["code"] in ("storage", "draining"), reply
            await trio.sleep(0.05)

    async def follow(self, prompt):
        """Take a few chunks from one node, and then go on at another."""
        seen = self.followed[prompt] = []
        while not seen or seen[-1]["type"] != "end":
            with contextlib.suppress(*_GONE), trio.move_on_after(2):
                async with self.chance.choice(self.nodes).connect() as client:
                    await client.send(op="attach", id=self.ids[prompt], after=len(seen))
                    for _ in range(self.chance.randint(1, 4)):
                        if (chunk := await client.receive())["type"] == "error":
                            assert chunk["code"] == "storage", chunk
                            break
                        seen.append(chunk)
                        if chunk["type"] == "end":
                            return
                    else:
                        continue
            await trio.sleep(0.1)

    async def send_all(self, seconds):
        async def send(prompts):
            for n in prompts:
                await trio.sleep_until(began + seconds * n / STREAMS)
                await self.submit(f"p{n}")
                if n % 10 == 0:
                    nursery.start_soon(self.follow, f"p{n}")

        began, prompts = trio.current_time(), iter(range(STREAMS))
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(send, prompts)

    async def check(self):
        """Returns how many streams were taken over."""
        taken_over = 0
        async with self.nodes[0].connect() as client:
            for prompt, id in self.ids.items():
                chunks = []
                while not chunks or chunks[-1]["type"] == "error":
                    await client.send(op="attach", id=id)
                    chunks = await client.until_end()
                assert [chunk["seq"] for chunk in chunks] == list(range(1, len(chunks) + 1))
                assert chunks[-1]["status"] == "completed", chunks
                assert self.followed.get(prompt, chunks) == chunks, "a follower saw something else"
                words = []
                for chunk in chunks[:-1]:
                    words = [] if chunk.get("discard") else words + chunk.get("text", "").split()
                attempt = words[0].split(".")[1]
                assert words == [f"{prompt}.{attempt}.{n}" for n in range(WORDS)], chunks
                retries = [chunk["reason"] for chunk in chunks if chunk["type"] == "retry"]
                assert self.witness.attempts[prompt] <= len(retries) + 1, "sent again in silence"
                taken_over += "interrupted" in retries
                rows = (
                    await self.cluster.valkey.command("XRANGE", f"{{streamsup}}:c:{id}", "-", "+")
                    if retries
                    else None
                )
                assert rows is None or repr(rows).count('"type":"end"') == 1, rows
            [total] = (await client.ask(op="usage"))["groups"]
        assert total["streams"] == total["completed"] == len(set(self.ids.values())) == STREAMS
        logs = "".join(node.log for node in self.nodes)
        assert "Traceback" not in logs, logs[logs.find("Traceback") :][:5000]
        [(id, ends)] = Counter(re.findall(r"stream id=(\w+) .* end=", logs)).most_common(1)
        assert ends == 1, re.findall(f".*{id}.*", logs)
        assert not self.witness.faults, self.witness.faults
        assert CONCURRENCY / 2 < self.witness.peak <= CONCURRENCY, self.witness.peak
        left = await self.cluster.valkey.command("KEYS", "{streamsup}:*")
        assert not [key for key in left if re.search(rb"}:(own:|q:|lines|due|waiting)", key)]
        return taken_over


async def run(seed, cluster, rounds=1):
    # Some answers outlast a lease, so that a node that kept its sockets would be caught.
    witness = Witness(lambda prompt: 1.0 if prompt.endswith(("00", "50")) else 0.05)
    async with trio.open_nursery() as servers:
        url = await serve(servers, witness.answer)
        wires = [await Wire(cluster.valkey).serve(servers) for _ in range(3)]
        for n, wire in enumerate(wires):
            settings = f'headers = {{ x-node = "{n}" }}\n{SETTINGS}{cluster.table(LEASE, wire.url)}'
            await cluster.add().start(url, settings, daemon="drain = 0.1")
        ordeal = Ordeal(seed, cluster, wires, witness)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ordeal.make_trouble, rounds)
            nursery.start_soon(ordeal.send_all, 20 * rounds)
        taken_over = await ordeal.check()
        servers.cancel_scope.cancel()
    assert taken_over > 10
    return taken_over


async def main(first, count):
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory(prefix="ssup", dir="/tmp") as home:
            cluster = Cluster(Path(home), Valkey(Path(home, "valkey")))
            try:
                await cluster.valkey.start()
                with trio.fail_after(300):
                    taken_over = await run(seed, cluster, rounds=3)
                print(f"seed {seed}: {STREAMS} streams, {taken_over} taken over", flush=True)
            finally:
                await cluster.close()
                await kill(cluster.valkey.process)


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))
