"""`python -m tests.fuzz.run SECONDS [TARGET...]`: fuzz each parser with atheris.

An input that breaks a target is saved in tests/fuzz/findings, where the tests replay it.
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["supervisor"]):
    from supervisor.wire.dialects import DIALECTS, dialect_named
    from tests.fuzz.targets import TARGETS

    # Or they would be imported when first used, and not be instrumented.
    list(map(dialect_named, DIALECTS))

# JSON is parsed in C, where the fuzzer cannot see which words and values matter.
WORDS = [
    r"null",
    r"true",
    r"-1",
    r"1e999",
    r"99999999999999999999",
    r"[]",
    r"{}",
    r"[{}]",
    r"[null]",
    r'""',
    r"\ud83d",
    r"\ude00",
    r"<think>",
    r"</think>",
    r"data:",
    r"event:",
    r"error:",
    r"[DONE]",
    r'"error":',
    r'"type":',
    r'"index":',
    r'"id":',
    r'"name":',
    r'"content":',
    r'"usage":',
    "content-length:",
    "transfer-encoding:chunked",
    "connection:upgrade",
    "\r\n",
]


def fuzz(name, seconds):
    target, seeds = TARGETS[name]
    findings = Path(__file__).with_name("findings")
    findings.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        entries = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
        Path(corpus, "words").write_text("".join(f'"{entry}"\n' for entry in entries))
        options = {
            "max_total_time": seconds,
            "timeout": 10,
            "verbosity": 0,
            "print_final_stats": 1,
            "dict": f"{corpus}/words",
            "artifact_prefix": f"{findings}/{name}.",
        }
        atheris.Setup([name, corpus, *(f"-{k}={v}" for k, v in options.items())], target)
        atheris.Fuzz()


def holds(name, seconds):
    # libFuzzer ends its process. A fork spares each target the instrumenting of the imports.
    print(f"== {name}", file=sys.stderr)
    if not (pid := os.fork()):
        fuzz(name, seconds)
        sys.exit()
    return os.waitpid(pid, 0)[1] == 0


if __name__ == "__main__":
    broken = [name for name in sys.argv[2:] or TARGETS if not holds(name, sys.argv[1])]
    sys.exit(f"broken: {', '.join(broken)}" if broken else 0)
