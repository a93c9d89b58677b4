"""`python libraries.py LIBRARY PROMPT MODEL...` prints each model's answer, after a tool loop.

This runs in the libraries' own virtual environment. They find the door in the usual variables.
"""

import asyncio
import sys
from pathlib import Path

MARK = {"cache_control": {"type": "ephemeral"}}


def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


async def openai_agents(model, prompt):
    from agents import Agent, Runner, function_tool

    run = Runner.run_streamed(Agent(name="a", model=model, tools=[function_tool(read)]), prompt)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai(model, prompt):
    from pydantic_ai import Agent

    return (await Agent(f"openai:{model}", tools=[read]).run(prompt)).output


async def anthropic(model, prompt):
    from anthropic import Anthropic, beta_tool

    runner = Anthropic().beta.messages.tool_runner(
        model=model,
        max_tokens=4096,
        system=[{"type": "text", "text": "Be brief.", **MARK}],
        messages=[{"role": "user", "content": prompt}],
        tools=[beta_tool(read)],
        stream=True,
    )
    return runner.until_done().content[-1].text


async def langchain(model, prompt):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model), [read], name="reader")
    message = {"role": "user", "content": [{"type": "text", "text": prompt, **MARK}]}
    return agent.invoke({"messages": [message]})["messages"][-1].text


async def instructor(model, prompt):
    """Its loop is to send a call's validation error back as the call's result."""
    import instructor
    import pydantic

    class Reply(pydantic.BaseModel):
        text: str

        @pydantic.field_validator("text")
        @classmethod
        def is_no_file(cls, text):
            if Path(text).exists():
                raise ValueError(f"that is a file, which says: {read(text)}")
            return text

    client = instructor.from_provider(f"openai/{model}")
    return client.create(response_model=Reply, messages=[{"role": "user", "content": prompt}]).text


async def main(library, prompt, *models):
    for model in models:
        print(await globals()[library](model, prompt))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
