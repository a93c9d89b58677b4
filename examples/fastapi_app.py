"""Stream answers to a browser: uvicorn fastapi_app:app, then open http://127.0.0.1:8000

Closing the tab cancels the request, and so closes the socket to the model.
"""

import contextlib
import json
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, StreamingResponse

import supervisor
from supervisor.aio import AsyncioSupervisor

PAGE = """<!doctype html>
<title>Ask</title>
<form><input name="prompt" size="60" autofocus> <button>Ask</button></form>
<p id="answer" style="white-space: pre-wrap"></p>
<p id="problem" style="color: firebrick"></p>
<script>
  if (location.search) {
    const events = new EventSource("/ask" + location.search);
    // Unless it is closed, the browser asks again.
    const stop = (why) => { events.close(); problem.append(why); };
    events.onmessage = (event) => answer.append(JSON.parse(event.data));
    events.addEventListener("end", (event) => stop(JSON.parse(event.data)));
    events.onerror = () => stop("The connection broke.");
  }
</script>
"""


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncioSupervisor]]:
    async with supervisor.aio.open_supervisor(supervisor.load_config()) as sup:
        yield {"sup": sup}


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def page() -> HTMLResponse:
    return HTMLResponse(PAGE)


@app.get("/ask")
async def ask(prompt: str, request: Request) -> StreamingResponse:
    return StreamingResponse(events(request.state.sup, prompt), media_type="text/event-stream")


async def events(sup: AsyncioSupervisor, prompt: str) -> AsyncIterator[str]:
    problem = ""
    try:
        async with sup.stream(prompt) as stream:
            async for text in stream.text():
                yield f"data: {json.dumps(text)}\n\n"
    except supervisor.SupervisorError as error:
        problem = str(error)
    yield f"event: end\ndata: {json.dumps(problem)}\n\n"
