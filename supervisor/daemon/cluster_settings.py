"""`[cluster]`, checked and resolved. This imports nothing of the optional extra."""

import importlib.util

from supervisor.config import ClusterConfig, read_secret
from supervisor.errors import ConfigError


def check_cluster(cluster: ClusterConfig) -> str | None:
    """The password, if one is given apart from the URL. Raises `ConfigError` if the daemon could
    not even try to join. Connects to nothing."""
    if not importlib.util.find_spec("redis"):
        raise ConfigError("[cluster] needs an extra: pip install 'stream-supervisor[cluster]'")
    if cluster.ca_file and not cluster.ca_file.is_file():
        raise ConfigError(f"cluster.ca_file: there is no file {cluster.ca_file}")
    return read_secret(
        "cluster",
        env=cluster.password_env,
        file=cluster.password_file,
        credential=cluster.credential,
    )
