"""Reads faulty streams with one client, and prints what its caller would have seen.

Each client gets the same limits, as far as it has settings for them, and one retry. It is closed
the way its own docs advise. Each line of input is a stream to read, in a fresh fork.
"""

import asyncio
import collections
import json
import multiprocessing
import sys

import pydantic

from bench.load import peak_memory

# Seconds of silence, and seconds without any answer.
IDLE, THINK = 2, 4
QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


class Review(pydantic.BaseModel, extra="forbid"):
    stars: int


TOOL = {"name": "rate", "description": "Rate it", "parameters": Review.model_json_schema()}
TOOLS = [{"type": "function", "function": TOOL}]
SCHEMA = {"name": "review", "schema": Review.model_json_schema(), "strict": True}
CHAT_FIELDS = {
    "text": {},
    "tool": {"tools": TOOLS},
    "schema": {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
}


class Witness:
    def __init__(self):
        self.text, self.calls = "", collections.defaultdict(str)
        self._memory = peak_memory()

    def sees(self, text):
        """Returns whether to leave the loop."""
        self.text += text or ""
        return text == "leave"

    def answer(self):
        """Every caller parses a call's arguments, and so finds out if they are broken."""
        return [json.loads(each) for each in self.calls.values()] or self.text

    def testify(self, answer=None, error=None):
        grew = peak_memory() - self._memory
        print(json.dumps({"answer": answer, "error": error, "grew": grew}), flush=True)


def ours():
    import trio

    import supervisor

    async def read(url, wants):
        config = supervisor.Config(
            upstreams={"mock": supervisor.Upstream(url=url, model="m")},
            timeouts=supervisor.Timeouts(idle=IDLE, think=THINK),
            retry=supervisor.RetryPolicy(attempts=2, backoff=0.5),
        )
        fields = {"text": {}, "tool": {"tools": TOOLS}, "schema": {"schema": SCHEMA["schema"]}}
        async with supervisor.open_supervisor(config) as sup:
            witness = Witness()
            try:
                async with sup.stream("Hi", **fields[wants]) as stream:
                    async for chunk in stream:
                        if chunk.type == "tool_call":
                            witness.calls[chunk.seq] = chunk.arguments
                        elif chunk.type == "text" and witness.sees(chunk.text):
                            break
                witness.testify(witness.answer())
            except supervisor.StreamError as error:
                witness.testify(error=error.result.end.reason)
            except ValueError as error:
                witness.testify(error=type(error).__name__)
            await trio.sleep_forever()

    return lambda url, wants: trio.run(read, url, wants)


async def read_chat(opening, witness, after_each=lambda choice: False):
    stream = await opening
    try:
        async for event in stream:
            for choice in event.choices:
                for call in choice.delta.tool_calls or ():
                    witness.calls[call.index] += call.function.arguments or ""
                if witness.sees(choice.delta.content) or after_each(choice):
                    return
    finally:
        await (stream.aclose() if type(stream).__module__.startswith("litellm") else stream.close())


async def read_plainly(opening, witness, wants):
    await read_chat(opening, witness)


async def read_carefully(opening, witness, wants):
    """What a caller can add to the SDK in twenty lines."""

    def after_each(choice):
        nonlocal finish
        if (choice.delta.content or "").strip() or choice.delta.tool_calls:
            deadline.reschedule(asyncio.get_running_loop().time() + THINK)
        finish = choice.finish_reason
        return bool(finish)

    finish = None
    async with asyncio.timeout(THINK) as deadline:
        await read_chat(opening, witness, after_each)
    if finish not in ("stop", "tool_calls") and witness.text != "leave":
        raise ValueError(f"the answer is not whole: {finish}")
    if not (witness.text.strip() or witness.calls):
        raise ValueError("the answer is empty")
    if wants == "schema":
        Review.model_validate_json(witness.text)


def on_asyncio(create, read=read_plainly):
    async def main(url, wants):
        witness = Witness()
        try:
            await read(create(url, **QUESTION, **CHAT_FIELDS[wants]), witness, wants)
            witness.testify(witness.answer())
        except Exception as error:
            witness.testify(error=type(error).__name__)
        await asyncio.Event().wait()

    return lambda url, wants: asyncio.run(main(url, wants))


def sdk(model="m", timeout=IDLE, max_retries=1):
    import openai.resources.chat

    client = openai.AsyncOpenAI(api_key="none", timeout=timeout, max_retries=max_retries)
    return lambda url, **fields: client.copy(base_url=url).chat.completions.create(
        model=model, **fields
    )


def litellm():
    import litellm

    litellm.suppress_debug_info, litellm.telemetry = True, False
    litellm.enable_json_schema_validation = True
    settings = {"api_key": "none", "timeout": IDLE, "stream_timeout": IDLE, "max_retries": 1}
    return on_asyncio(
        lambda url, **fields: litellm.acompletion("openai/m", api_base=url, **settings, **fields)
    )


CLIENTS = {
    "ours": ours,
    "openai": lambda: on_asyncio(sdk()),
    "careful": lambda: on_asyncio(sdk(), read_carefully),
    "litellm": litellm,
    # The gateway has the limits and the retry.
    "tensorzero": lambda: on_asyncio(sdk("tensorzero::function_name::f", None, 0)),
}

if __name__ == "__main__":
    read, reader = CLIENTS[sys.argv[1]](), None
    print("ready", flush=True)
    for line in sys.stdin:
        if order := json.loads(line):
            reader = multiprocessing.get_context("fork").Process(target=read, args=order)
            reader.start()
        else:
            reader.kill()
            reader.join()
            print("\nready", flush=True)
