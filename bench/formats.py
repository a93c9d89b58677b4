"""What a client of each door sends, and where it finds the text of an event."""

CALL = '{"path": "main.py"}'
SOURCE = 'def greet(name):\n    print(f"Hello, {name}")\n\n' * 73
TOOL = {"name": "read", "description": "Read a file"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def conversation(load, turn):
    earlier = (item for number in range(load.turns) for item in turn(f"call_{number:024}"))
    return [{"role": "user", "content": load.prompt}, *earlier]


def tools(load, tool):
    return {"tools": [tool]} if load.turns else {}


def chat(load):
    def turn(id):
        call = {"id": id, "type": "function", "function": {"name": "read", "arguments": CALL}}
        yield {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": id, "content": SOURCE}

    tool = {"type": "function", "function": TOOL | {"parameters": SCHEMA}}
    return {"messages": conversation(load, turn), **tools(load, tool)}


def messages(load):
    def turn(id):
        call = {"type": "tool_use", "id": id, "name": "read", "input": {"path": "main.py"}}
        result = {"type": "tool_result", "tool_use_id": id, "content": SOURCE}
        yield {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, call]}
        yield {"role": "user", "content": [result]}

    tool = TOOL | {"input_schema": SCHEMA}
    return {"messages": conversation(load, turn), "max_tokens": 100_000, **tools(load, tool)}


def responses(load):
    def turn(id):
        yield {"role": "assistant", "content": "Let me look."}
        yield {"type": "function_call", "call_id": id, "name": "read", "arguments": CALL}
        yield {"type": "function_call_output", "call_id": id, "output": SOURCE}

    tool = {"type": "function", **TOOL, "parameters": SCHEMA}
    return {"input": conversation(load, turn), **tools(load, tool)}


FORMATS = {
    "openai": (
        "/v1/chat/completions",
        chat,
        lambda event: (choices := event["choices"]) and choices[0]["delta"].get("content"),
    ),
    "anthropic": (
        "/v1/messages",
        messages,
        lambda event: event["type"] == "content_block_delta" and event["delta"]["text"],
    ),
    "openai-responses": (
        "/v1/responses",
        responses,
        lambda event: event["type"] == "response.output_text.delta" and event["delta"],
    ),
}
