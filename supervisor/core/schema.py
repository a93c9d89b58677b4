"""Schema checks that never hold up the event loop: small ones on the spot, others in workers."""

import json
import os
import subprocess
import sys

import msgspec
import trio

from supervisor.wire.failures import Failure

_WORKERS = 4
# What a worker may spend on a job: a base, and more for each character of the answer.
_CPU_SECONDS, _CPU_SECONDS_PER_CHARACTER = 5, 1e-6
_MEMORY, _MEMORY_PER_CHARACTER = 512 * 2**20, 40
# Characters sent at once. A worker that has had more is not kept, as it would keep the memory.
_PIECE = 2**19
# All that a worker gets of the environment, which holds keys.
_INHERITED = ("PYTHONHOME", "LD_LIBRARY_PATH")


class _WithSchema(msgspec.Struct):
    schema: msgspec.Raw


class _WorkerDied(Exception):
    pass


def invalid(problem: str | None) -> Failure | None:
    # The upstream is well, so there is nothing to wait for before asking again.
    return None if problem is None else Failure("invalid", problem, transient=True, wait=0)


class SchemaChecker:
    """Owns the worker processes, which start when first needed. Cancelling a check kills its own.

    A `request` is the encoded one, so that nothing more is kept for a stream that waits.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._turns = trio.CapacityLimiter(_WORKERS)
        self._idle: list[trio.Process] = []

    async def fault_of_schema(self, request: bytes) -> str | None:
        """Why the request's schema cannot be used, if it cannot."""
        try:
            return await self._find_problem(request, None)
        except _WorkerDied:
            return "it takes too much time or memory to read"
        except OSError as error:
            return f"no process could be started to check it ({error.strerror})"

    async def judge(self, request: bytes, answer: str) -> Failure | None:
        try:
            problem = await self._find_problem(request, answer)
        except _WorkerDied:
            detail = "checking the answer takes too much time or memory; simplify the schema"
            return Failure("invalid", detail)
        except OSError as error:
            detail = f"no process could be started to check the answer ({error.strerror})"
            return Failure("internal", detail)
        return invalid(problem)

    async def _find_problem(self, request: bytes, answer: str | None) -> str | None:
        # Only those who use a schema pay for loading the validator.
        from supervisor.core import validation

        schema = str(msgspec.json.decode(request, type=_WithSchema).schema, "utf-8")
        if validation.is_cheap(schema, answer or ""):
            return validation.find_problem(schema, answer)
        async with self._turns:
            self._idle = [worker for worker in self._idle if worker.poll() is None]
            worker = self._idle.pop() if self._idle else await self._nursery.start(_run_worker)
            try:
                problem = await _ask(worker, schema, answer)
            except BaseException:
                worker.kill()
                raise
            if len(schema) + len(answer or "") > _PIECE:
                worker.kill()
            else:
                self._idle.append(worker)
        return problem


@trio.lowlevel.enable_ki_protection
async def _run_worker(task_status: trio.TaskStatus[trio.Process]) -> None:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    worker = await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "supervisor.core.validation"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # A panic's message could quote the answer.
        stderr=subprocess.DEVNULL,
        env=environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        # Out of the reach of Ctrl-C, after which a daemon still finishes its streams.
        start_new_session=True,
    )
    assert worker.stdio is not None
    try:
        task_status.started(worker)
        await worker.wait()
    finally:
        worker.kill()
        with trio.CancelScope(shield=True):
            await worker.stdio.aclose()
            await worker.wait()


async def _ask(worker: trio.Process, schema: str, answer: str | None) -> str | None:
    assert worker.stdio is not None
    length = len(answer or "")
    job = [
        len(schema),
        None if answer is None else length,
        _CPU_SECONDS + _CPU_SECONDS_PER_CHARACTER * length,
        _MEMORY + _MEMORY_PER_CHARACTER * length,
    ]
    reply = b""
    try:
        for text in (json.dumps(job) + "\n", schema, answer or ""):
            for start in range(0, len(text), _PIECE):
                await worker.stdio.send_all(text[start : start + _PIECE].encode())
        while not reply.endswith(b"\n"):
            if not (more := await worker.stdio.receive_some()):
                raise _WorkerDied
            reply += more
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        raise _WorkerDied from None
    return msgspec.json.decode(reply, type=str | None)
