"""The guest's model, on Ollama's port. It says the prompt back, and logs it."""

import trio

from supervisor.testing import MockUpstream, stall


def turn(request):
    prompt = request.json["messages"][-1]["content"]
    with open("/run/prompts", "a") as log:
        print(prompt, file=log)
    return [prompt, stall()] if prompt == "stall" else [prompt]


async def main():
    async with MockUpstream(turn).listen("127.0.0.1", 11434):
        await trio.sleep_forever()


trio.run(main)
