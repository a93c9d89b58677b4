"""The public names, which `supervisor` itself offers."""

from supervisor.chunks import (
    AttemptRecord as AttemptRecord,
    Chunk as Chunk,
    Citation as Citation,
    End as End,
    Gap as Gap,
    Opaque as Opaque,
    Raw as Raw,
    Reasoning as Reasoning,
    Refusal as Refusal,
    Retry as Retry,
    Text as Text,
    Timings as Timings,
    ToolCall as ToolCall,
    ToolDelta as ToolDelta,
    Usage as Usage,
)
from supervisor.config import (
    Config as Config,
    Limits as Limits,
    Price as Price,
    RetryPolicy as RetryPolicy,
    Upstream as Upstream,
    load_config as load_config,
)
from supervisor.control.client import Client as Client, connect as connect
from supervisor.core.reading import Chunks as Chunks, Handle as Handle, Stream as Stream
from supervisor.core.records import Statistics as Statistics
from supervisor.core.sink import StreamInfo as StreamInfo
from supervisor.core.supervisor import Supervisor as Supervisor
from supervisor.errors import (
    BadRequest as BadRequest,
    ConfigError as ConfigError,
    DaemonUnavailable as DaemonUnavailable,
    Refused as Refused,
    SupervisorError as SupervisorError,
)
from supervisor.opening import open_supervisor as open_supervisor, run_supervisor as run_supervisor
from supervisor.request import Request as Request, Timeouts as Timeouts
from supervisor.result import Result as Result, StreamError as StreamError
from supervisor.wire.dialect import Call as Call, Dialect as Dialect, Post as Post
from supervisor.wire.dialects import register_dialect as register_dialect
