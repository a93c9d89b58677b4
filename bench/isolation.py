"""Starts every process of the benchmarks, with no way off the machine and no secrets to send.

The Makefile provides the network namespace. Nothing is started outside one.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import psutil

# The whole environment. LiteLLM otherwise fetches price lists and header tables, reads `.env`
# files and reports its use.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_LOG": "ERROR",
    "LITELLM_MODE": "PRODUCTION",
}


def environment(own=None):
    """The environment for a new process, which inherits nothing of ours."""
    interfaces = psutil.net_if_stats()
    if [name for _, name in socket.if_nameindex() if interfaces[name].isup] != ["lo"]:
        sys.exit("use `make bench` or `make faults`: they run where there is only loopback")
    return OFFLINE | (own or {})


@contextlib.contextmanager
def running(program, *arguments, env=None, core=None, **options):
    pin = [] if core is None else [shutil.which("taskset"), "-c", str(core)]
    argv = [*pin, shutil.which(program) or program, *arguments]
    with subprocess.Popen(argv, env=environment(env), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*argv, stdin=None, **options):
    """Run a program to its end, and return its output and the seconds of CPU that it took."""
    pipes = {"stdin": stdin or subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with running(*argv, **pipes, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv, output)
    return output, usage.ru_utime + usage.ru_stime
