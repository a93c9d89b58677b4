"""From options, arguments, files and standard input to a request, as JSON.

The supervisor checks the values.
"""

import base64
import json
import os
import re
import select
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from supervisor.cli.terminal import STDIN, note
from supervisor.errors import BadRequest

Fields = dict[str, Any]

CLOCKS = {
    "queue": "the wait for a slot",
    "connect": "DNS, TCP and TLS",
    "first_token": "the wait for the first content",
    "idle": "silence between events",
    "stall": "the time between pieces of content",
    "think": "the time spent thinking, in all",
    "total": "the whole stream",
}


def request_fields(
    *,
    system: str | None,
    system_file: Path | None,
    schema: str | None,
    max_tokens: int | None,
    param: Sequence[str],
    fallback: Sequence[str],
    no_fallback: bool,
    sink: Sequence[str],
    **plain: Any,
) -> Fields:
    if fallback and no_fallback:
        raise BadRequest("give --fallback or --no-fallback, not both")
    fields = _given(
        timeouts=_given(**{clock: plain.pop(clock) for clock in CLOCKS}) or None,
        params=dict(map(_param, param)) | _given(max_tokens=max_tokens) or None,
        system=text_or_file("--system", system, system_file),
        schema=None if schema is None else _schema(schema),
        fallback=[] if no_fallback else list(fallback) or None,
        sinks=list(sink) or None,
        **plain,
    )
    check_unicode(json.dumps(fields, ensure_ascii=False), "an option")
    return fields


def prompt_fields(words: Sequence[str], images: Sequence[str], *, stdin: bool) -> Fields:
    text = "" if list(words) == ["-"] else check_unicode(" ".join(words), "the prompt")
    if stdin and (piped := _read_stdin(beside_prompt=bool(text))).strip():
        text = piped.removesuffix("\n") + "\n\n" + text if text else piped
    if not text.strip():
        raise BadRequest("the prompt is empty; give it as an argument or on standard input")
    if not images:
        return {"prompt": text}
    parts = [{"type": "image_url", "image_url": {"url": _image_url(image)}} for image in images]
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]}


def read_text(path: Path) -> str:
    try:
        return _read(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8(path) from None


def text_or_file(option: str, text: str | None, path: Path | None) -> str | None:
    """The value of `option`, or of its `-file` twin, which is the same as `"$(cat FILE)"`."""
    if path is None:
        return text
    if text is not None:
        raise BadRequest(f"give {option} or {option}-file, not both")
    if "\0" in (text := read_text(path)):
        raise not_utf8(path)
    if not text.strip():
        raise BadRequest(f"{path} is empty")
    return re.sub(r"\r\n?", "\n", text).rstrip("\n")


def check_unicode(text: str, what: str) -> str:
    """An argument's stray bytes reach Python as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise not_utf8(what) from None
    return text


def not_utf8(what: object) -> BadRequest:
    return BadRequest(f"{what} is not UTF-8 text; save or convert it as UTF-8")


def _given(**values: Any) -> Fields:
    return {name: value for name, value in values.items() if value is not None}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadRequest(f"cannot read {path}: {error.strerror}") from None


def _param(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise BadRequest("--param takes KEY=VALUE, such as temperature=0.2")
    try:
        return name, json.loads(value, parse_constant=str)
    except (ValueError, RecursionError):
        if value.startswith(("{", "[")):
            raise BadRequest(f"--param {name}: not valid JSON; check the shell's quotes") from None
        return name, value


def _schema(source: str) -> Any:
    inline = source.lstrip().startswith("{")
    text = source if inline else read_text(Path(source))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"{'--schema' if inline else source} is not valid JSON: {error}") from None


def _image_url(source: str) -> str:
    if source.startswith(("http://", "https://", "data:")):
        return source
    data = _read(Path(source))
    # By content, since providers refuse an image whose name gives the wrong type.
    marks = {
        "png": (1, b"PNG"),
        "jpeg": (0, b"\xff\xd8"),
        "gif": (0, b"GIF8"),
        "webp": (8, b"WEBP"),
    }
    for kind, (offset, mark) in marks.items():
        if data.startswith(mark, offset):
            return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    raise BadRequest(f"{source} is not a PNG, JPEG, GIF or WebP image; convert it to one")


# Seconds of silence after which a pipe may be one that nobody will write to or close.
_QUIET = 2
_READ_SIZE = 1 << 20


def _read_stdin(*, beside_prompt: bool) -> str:
    """All of standard input. A terminal is read only if there is no other prompt."""
    status = os.fstat(STDIN)
    if stat.S_ISCHR(status.st_mode):
        # Such as /dev/null, which `nohup` opens so that it cannot be read.
        if beside_prompt or not os.isatty(STDIN):
            return ""
        note("type the prompt, then press Ctrl-D")
    elif beside_prompt and _is_partly_read(status):
        raise BadRequest(
            "standard input is a partly read file, as in a `while read` loop; add --no-stdin,"
            " or send the rest of it with `cat |`"
        )
    try:
        return _read_all(announce=beside_prompt).decode("utf-8-sig")
    except OSError as error:
        raise BadRequest(f"cannot read standard input: {error.strerror}; add --no-stdin") from None
    except UnicodeDecodeError:
        raise BadRequest(
            "standard input is not UTF-8 text; convert it, or attach an image with --image"
        ) from None


def _is_partly_read(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and 0 < os.lseek(STDIN, 0, os.SEEK_CUR) < status.st_size


def _read_all(*, announce: bool) -> bytearray:
    """There is no time limit, since a slow writer looks just like one that will never write."""
    data = bytearray()
    while True:
        # Waiting here also suits a pipe that its maker left non-blocking.
        if not select.select([STDIN], [], [], _QUIET if announce else None)[0]:
            note("waiting for the end of standard input; --no-stdin leaves it unread")
            announce = False
        elif more := os.read(STDIN, _READ_SIZE):
            data += more
        else:
            return data
