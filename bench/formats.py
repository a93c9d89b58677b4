"""What a client of each door sends, and where it finds an event's text, or the end of a call."""

CALL = '{"path": "main.py"}'
SOURCE = 'def greet(name):\n    print(f"Hello, {name}")\n\n' * 73
TOOL = {"name": "read", "description": "Read a file"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
SCHEMA |= {"required": ["path"], "additionalProperties": False}
STRICT = {"name": "answer", "schema": SCHEMA, "strict": True}
CHAT_TOOL = {"type": "function", "function": TOOL | {"parameters": SCHEMA}}


def conversation(load, turn):
    earlier = (item for number in range(load.turns) for item in turn(f"call_{number:024}"))
    return [{"role": "user", "content": load.prompt}, *earlier]


def extras(load, tool, **schema):
    return ({"tools": [tool]} if load.turns or load.tool else {}) | (schema if load.schema else {})


def request_fields(load):
    """For the library, the socket and a batch."""
    return extras(load, CHAT_TOOL, schema=SCHEMA)


def chat(load):
    def turn(id):
        call = {"id": id, "type": "function", "function": {"name": "read", "arguments": CALL}}
        yield {"role": "assistant", "content": "Let me look.", "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": id, "content": SOURCE}

    fields = extras(load, CHAT_TOOL, response_format={"type": "json_schema", "json_schema": STRICT})
    return {"messages": conversation(load, turn), **fields}


def messages(load):
    def turn(id):
        call = {"type": "tool_use", "id": id, "name": "read", "input": {"path": "main.py"}}
        result = {"type": "tool_result", "tool_use_id": id, "content": SOURCE}
        yield {"role": "assistant", "content": [{"type": "text", "text": "Let me look."}, call]}
        yield {"role": "user", "content": [result]}

    tool = TOOL | {"input_schema": SCHEMA}
    fields = extras(load, tool, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    return {"messages": conversation(load, turn), "max_tokens": 100_000, **fields}


def responses(load):
    def turn(id):
        yield {"role": "assistant", "content": "Let me look."}
        yield {"type": "function_call", "call_id": id, "name": "read", "arguments": CALL}
        yield {"type": "function_call_output", "call_id": id, "output": SOURCE}

    tool = {"type": "function", **TOOL, "parameters": SCHEMA}
    fields = extras(load, tool, text={"format": {"type": "json_schema", **STRICT}})
    return {"input": conversation(load, turn), **fields}


def chat_piece(event):
    return (choices := event["choices"]) and (
        choices[0]["delta"].get("content") or choices[0].get("finish_reason") == "tool_calls"
    )


def messages_piece(event):
    delta = event.get("delta")
    return delta and (delta.get("text") or delta.get("stop_reason") == "tool_use")


def responses_piece(event):
    if event["type"] == "response.output_text.delta":
        return event["delta"]
    return event["type"] == "response.function_call_arguments.done"


FORMATS = {
    "openai": ("/v1/chat/completions", chat, chat_piece),
    "anthropic": ("/v1/messages", messages, messages_piece),
    "openai-responses": ("/v1/responses", responses, responses_piece),
}
