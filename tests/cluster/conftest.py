from tests.daemon.scripted import mock  # noqa: F401
