"""How each client is run. docs/clients.md gives the same settings."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import attrs
import trio

from tests.gateway.door import TOKEN, Door

HERE = Path(__file__).parent
INSTALLED = (HERE.parents[1] / ".cache" / "clients").resolve()
NODE_MODULES = INSTALLED / "node" / "node_modules"

PROMPT = "What is in my notes?"
NOTES = "heron-4417"


@attrs.frozen
class Ran:
    status: int
    out: str
    err: str


@attrs.frozen
class Desk:
    """A scratch home, from which clients reach the door and nothing else."""

    home: Path
    door: Door

    async def run(self, *argv, **env):
        done = await trio.run_process(
            argv,
            env={"HOME": str(self.home), "PATH": os.defpath, "DO_NOT_TRACK": "1", **env},
            cwd=self.home / "project",
            stdin=subprocess.DEVNULL,
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        return Ran(done.returncode, done.stdout.decode(), done.stderr.decode())

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return str(path)

    async def library(self, name, *models):
        return await self.run(
            *(INSTALLED / "libraries/bin/python", HERE / "libraries.py", name, PROMPT, *models),
            OPENAI_BASE_URL=f"{self.door.url}/v1",
            OPENAI_API_KEY=TOKEN,
            ANTHROPIC_BASE_URL=self.door.url,
            ANTHROPIC_API_KEY=TOKEN,
            OPENAI_AGENTS_DISABLE_TRACING="1",
        )

    async def vercel(self, provider, *models):
        return await self.run(
            *(shutil.which("node"), HERE / "vercel.cjs", provider, PROMPT, *models),
            NODE_PATH=str(NODE_MODULES),
            DOOR_URL=self.door.url,
            STREAMSUP_TOKEN=TOKEN,
        )

    async def aider(self, model):
        # Without this, it would try to download a list of models.
        self.write(".aider.model.metadata.json", json.dumps({f"openai/{model}": {"mode": "chat"}}))
        return await self.run(
            *(INSTALLED / "aider/bin/aider", "--model", f"openai/{model}", "--message", PROMPT),
            *("--yes-always", "--no-analytics", "--no-check-update", "--no-show-release-notes"),
            OPENAI_API_BASE=f"{self.door.url}/v1",
            OPENAI_API_KEY=TOKEN,
            LITELLM_LOCAL_MODEL_COST_MAP="True",
        )

    async def codex(self, *options):
        self.write(
            ".codex/config.toml",
            f"""
            model_provider = "streamsup"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features.plugins = false

            [model_providers.streamsup]
            name = "streamsup"
            base_url = "{self.door.url}/v1"
            env_key = "STREAMSUP_TOKEN"
            wire_api = "responses"
            """,
        )
        codex = binary("@openai/codex-linux-*/vendor/*/bin/codex")
        return await self.run(codex, "exec", *options, PROMPT, STREAMSUP_TOKEN=TOKEN)

    async def claude_code(self, *options):
        return await self.run(
            *(binary("@anthropic-ai/claude-code-linux-*/claude"), "-p", PROMPT, *options),
            ANTHROPIC_BASE_URL=self.door.url,
            ANTHROPIC_API_KEY=TOKEN,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_TELEMETRY="1",
            DISABLE_AUTOUPDATER="1",
            DISABLE_ERROR_REPORTING="1",
        )

    async def opencode(self, model, provider="openai-compatible"):
        door = {
            "npm": f"@ai-sdk/{provider}",
            "options": {"baseURL": f"{self.door.url}/v1", "apiKey": "{env:STREAMSUP_TOKEN}"},
            "models": {model: {}},
        }
        off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        return await self.run(
            binary("opencode-linux-*/bin/opencode"),
            *("run", "--pure", "-m", f"streamsup/{model}", PROMPT),
            OPENCODE_CONFIG=self.write("door.json", json.dumps({"provider": {"streamsup": door}})),
            STREAMSUP_TOKEN=TOKEN,
            **{f"OPENCODE_DISABLE_{feature}": "1" for feature in off},
        )


def binary(pattern):
    """The native program in a package, since the install scripts that link it are not run."""
    return min(NODE_MODULES.glob(pattern))
