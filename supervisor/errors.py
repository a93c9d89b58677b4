"""The exceptions that the package raises on purpose. `StreamError` is beside its `Result`."""


class SupervisorError(Exception):
    """The base of them all. The message is meant for a person, and never holds a key."""


class Refused(SupervisorError):
    """The request was not accepted, and nothing was sent upstream.

    `code` is `bad_request`, `unknown_upstream`, `not_found`, `forbidden`, `conflict`,
    `too_large`, `overloaded`, `draining`, `bad_config` or `storage`.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class BadRequest(Refused, ValueError):
    """The request itself is at fault."""

    def __init__(self, message: str) -> None:
        super().__init__("bad_request", message)
        self.args = (message,)


class ConfigError(Refused, ValueError):
    """The configuration is at fault."""

    def __init__(self, message: str) -> None:
        super().__init__("bad_config", message)
        self.args = (message,)


class OverLimit(Refused):
    """A key at the HTTP door is over its rate or its budget, for `wait` more seconds."""

    def __init__(self, code: str, message: str, wait: float) -> None:
        super().__init__(code, message)
        self.wait = wait


class DaemonUnavailable(SupervisorError, ConnectionError):
    """The daemon could not be reached, or went away in mid-reply."""
