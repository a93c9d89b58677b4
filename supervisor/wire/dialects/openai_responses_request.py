"""Phrasing a request for OpenAI's Responses API."""

import contextlib
import re
from typing import Any

from supervisor.wire import hosts
from supervisor.wire.conversation import MessagePart, ToolUse, Turn, read_conversation
from supervisor.wire.dialect import Call, Post, cannot, present, with_params
from supervisor.wire.payload import (
    Malformed,
    objects,
    parse_mended,
    to_json,
)
from supervisor.wire.schemas import suits_strict

_NAME = "openai-responses"
_PLACES = {name: name for name in ("temperature", "top_p", "parallel_tool_calls", "user")} | {
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}
_IDS = hosts.IdRule(r".{1,64}")
# Each of these works only with stored responses.
_NEED_STORE = ("store", "previous_response_id", "conversation", "background")
_SEALED_REASONING = "reasoning.encrypted_content"
_NEVER_REASONS = re.compile(r"(chat)?gpt-[34]")
# What stands between two messages, or two summaries, of one reply.
BETWEEN = "\n\n"

# Items that ask the client to act, and are not function calls. Callers see each as an ordinary tool
# call, and answer it with an ordinary tool message.
_ALWAYS_THE_CLIENTS = (
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
    "mcp_approval_request",
)
# The fields that say what an item is, and not what it asks for.
_ABOUT = ("type", "id", "call_id", "status", "execution", "environment", "caller", "created_by")


def post_for(call: Call) -> Post:
    conversation = read_conversation(call, _NAME, _IDS)
    if call.prefill:
        raise cannot(_NAME, "a prefill")
    params = dict(call.params)
    is_stored = any(params.get(name) for name in _NEED_STORE)
    if not is_stored:
        # Or the prompt is kept for 30 days. Reasoning then has to travel with the history.
        params.setdefault("store", False)
        asked = params.get("include", [])
        if isinstance(asked, list) and not _NEVER_REASONS.match(call.need_model()):
            params["include"] = asked + [_SEALED_REASONING] * (_SEALED_REASONING not in asked)
    body = present(
        model=call.need_model(),
        input=_input(conversation.turns, is_stored),
        stream=call.stream,
        max_output_tokens=call.max_tokens,
        tools=[
            {"type": "function", **tool.declare("parameters"), "strict": tool.strict}
            for tool in conversation.tools
        ],
        tool_choice=conversation.choice,
    )
    if conversation.forced:
        body["tool_choice"] = {"type": "function", "name": conversation.forced}
    if call.schema is not None:
        shape = {"name": "response", "schema": call.schema, "strict": suits_strict(call.schema)}
        body["text"] = {"format": {"type": "json_schema", **shape}}
    url, headers = hosts.address(call, "/responses")
    return Post(url=url, headers=headers, body=with_params(body, params, _NAME, _PLACES))


def _input(turns: list[Turn], is_stored: bool) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    # By id, the calls that were not of functions.
    special: dict[str, dict[str, Any]] = {}
    for turn in turns:
        if turn.role == "assistant":
            items += _assistant_items(turn, special, is_stored)
            continue
        is_plain = all(part.kind == "text" for part in turn.parts) and len(turn.parts) < 2
        content = turn.text(_NAME) if is_plain else [_part(part) for part in turn.parts]
        if (use := turn.answers) is None:
            items.append({"role": turn.role, "content": content})
        elif use.id in special:
            items.append(_as_output(special[use.id], content))
        else:
            items.append(
                {"type": "function_call_output", "call_id": use.sent_id, "output": content}
            )
    return items


def _assistant_items(
    turn: Turn, special: dict[str, dict[str, Any]], is_stored: bool
) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    has_spoken = lost_reasoning = False
    for piece in turn.in_order(_NAME):
        if isinstance(piece, str):
            text, has_spoken = piece.removeprefix(BETWEEN if has_spoken else ""), True
            items.append({"type": "message", "role": "assistant", "content": text})
        elif isinstance(piece, ToolUse):
            call = {"name": piece.name, "arguments": piece.arguments or "{}"}
            items.append({"type": "function_call", "call_id": piece.sent_id, **call})
        elif (asked := as_call(piece)) is not None:
            # It takes the place of the function call that stood for it, if that was kept.
            if items and items[-1].get("call_id") == asked[0]:
                special[asked[0]] = items[-1] = piece
        elif piece.get("type") == "reasoning" and not (
            is_stored or piece.get("encrypted_content") or piece.get("content")
        ):
            # Only its id is left, and no server has kept what that names.
            lost_reasoning = True
        elif piece.get("type") not in ("message", "function_call"):
            items.append(piece)
        elif items and (last := items[-1]).get("type") == piece["type"] and "id" not in last:
            last |= {
                key: value for key, value in piece.items() if key != "id" or not lost_reasoning
            }
            if "id" in last and isinstance(last.get("content"), str):
                part = {"type": "output_text", "text": last["content"], "annotations": []}
                last.update(content=[part], status="completed")
    # Reasoning is rejected if it led nowhere, as when the turn was cut, or to a message whose id
    # a door's client has not kept.
    has_lost_id = bool(items) and items[-1].get("type") == "message" and "id" not in items[-1]
    last_words = [items.pop()] if has_lost_id else []
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items + last_words


def _part(part: MessagePart) -> dict[str, Any]:
    if part.kind == "text":
        return {"type": "input_text", "text": part.text}
    if part.kind == "image":
        return {"type": "input_image", "image_url": part.url, "detail": part.detail}
    if part.kind == "file":
        return {**part.source["file"], "type": "input_file"}
    raise part.refuse(_NAME)


def as_call(item: dict[str, Any]) -> tuple[str, str, str] | None:
    """The id, name and arguments of the call that `item` is; None if the server acts on it."""
    kind = str(item.get("type"))
    is_hosted = any(place.get("type") != "local" for place in objects(item.get("environment")))
    is_clients = kind in _ALWAYS_THE_CLIENTS or item.get("execution") == "client"
    if is_hosted or not is_clients or kind.endswith("_output"):
        return None
    asked = {key: value for key, value in item.items() if key not in _ABOUT and value is not None}
    name = asked.pop("name", "") if kind == "custom_tool_call" else kind.removesuffix("_call")
    return str(item.get("call_id") or item.get("id")), str(name), to_json(asked)


def _as_output(call: dict[str, Any], content: str | list[dict[str, Any]]) -> dict[str, Any]:
    """The item that answers `call`. A result that is a JSON object gives that item's fields."""
    kind, id = str(call["type"]), call.get("call_id") or call.get("id")
    output: dict[str, Any] = {"type": f"{kind}_output", "call_id": id, "output": content}
    match kind, content:
        case "custom_tool_call" | "local_shell_call", _:
            return output
        case "shell_call", _:
            outcome = {"type": "exit", "exit_code": 0}
            output["output"] = [{"stdout": content, "stderr": "", "outcome": outcome}]
        case "apply_patch_call", _:
            output["status"] = "completed"
        case "computer_call", [*_, {"image_url": url}]:
            output["output"] = {"type": "computer_screenshot", "image_url": url}
        case "tool_search_call", _:
            output = {
                "type": "tool_search_output",
                "call_id": id,
                "execution": "client",
                "tools": [],
            }
        case "mcp_approval_request", _:
            output = {"type": "mcp_approval_response", "approval_request_id": id, "approve": False}
    with contextlib.suppress(Malformed):
        fields = parse_mended(content) if isinstance(content, str) else None
        if isinstance(fields, dict) and fields.keys() & {"output", "status", "tools", "approve"}:
            output |= fields
    return output
