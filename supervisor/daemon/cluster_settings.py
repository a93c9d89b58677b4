"""`[cluster]`, checked and resolved. This imports nothing of the optional extra."""

import importlib.util
from pathlib import Path

from supervisor.config import ClusterConfig, Config, read_secret
from supervisor.errors import ConfigError
from supervisor.journal.database import count_queued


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


def check_journal(state_dir: Path, config: Config) -> bool:
    """Whether there is a journal. Raises `Refused` if a daemon with `config` would refuse it."""
    queued = count_queued(state_dir)
    if queued and config.cluster:
        raise ConfigError(
            f"cluster: the journal in {state_dir} has queued streams ({queued}), which a cluster"
            " would never run; serve without [cluster] until they have ended, or cancel them"
        )
    return queued is not None
