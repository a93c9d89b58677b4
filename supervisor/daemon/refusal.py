"""Telling the clients that wait at systemd's sockets why no daemon will serve them.

For as long as one waits, systemd starts the daemon again and again. A daemon that cannot start
answers them itself. In case it never got to run, `streamsup-refuse@.service` runs this module
after each start.
"""

import contextlib
import json
import socket
import subprocess
import sys
import time

from supervisor.control.client_protocol import unavailable
from supervisor.daemon.systemd import Inherited

# Seconds for all clients together to finish their requests. Closing on one resets its connection,
# and it might never see the reply.
_LINGER = 1

# What systemd means by a service's exit status, or by its result if it has none.
_CAUSES = {
    "226": "systemd cannot set up its sandbox; see that each ReadWritePaths= exists",
    "238": "systemd cannot set up its state directory",
    "243": "systemd cannot read the file of a LoadCredential=",
    "resources": "systemd cannot read an EnvironmentFile=, or lacks some other resource",
}

# Without the cause, since anybody may be asking.
_HTTP_BODY = (
    b'{"error":{"message":"the daemon is not running; see its log",'
    b'"type":"server_error","param":null,"code":"unavailable"}}'
)
_HTTP_REPLY = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s" % (len(_HTTP_BODY), _HTTP_BODY)
)


def refuse_waiting(control: socket.socket | None, http: socket.socket | None, cause: str) -> None:
    line = json.dumps(unavailable(f"the daemon cannot start: {cause}")).encode() + b"\n"
    deadline = time.monotonic() + _LINGER
    for listener, reply in ((control, line), (http, _HTTP_REPLY)):
        if listener is not None:
            listener.setblocking(False)
            # Bounded, as clients that come straight back would keep this going for ever.
            with contextlib.suppress(BlockingIOError):
                for _ in range(socket.SOMAXCONN):
                    _refuse(listener.accept()[0], reply, deadline)


def _refuse(client: socket.socket, reply: bytes, deadline: float) -> None:
    with client, contextlib.suppress(OSError):
        client.sendall(reply)
        client.shutdown(socket.SHUT_WR)
        while True:
            client.settimeout(left := max(deadline - time.monotonic(), 0))
            if not client.recv(1 << 20) or not left:
                break


def main() -> None:
    """The arguments name a service, as for `systemctl`."""
    unit = sys.argv[1:]
    show = ["systemctl", "show", "--property=ActiveState,StatusText,ExecMainStatus,Result", *unit]
    lines = subprocess.run(show, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    facts = dict(line.split("=", 1) for line in lines)
    # A daemon that got as far as a status answers for itself, or has crashed and will be back.
    if facts.get("StatusText") or facts.get("ActiveState") in ("activating", "active"):
        return
    cause = _CAUSES.get(facts.get("ExecMainStatus", "")) or _CAUSES.get(facts.get("Result", ""))
    with contextlib.ExitStack() as stack:
        control, http, _ = Inherited.take(stack)
        refuse_waiting(control, http, cause or f"see `systemctl status {' '.join(unit)}`")


if __name__ == "__main__":
    main()
