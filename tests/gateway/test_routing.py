"""Which upstream, and which of its models, a request's `model` leads to."""

from supervisor.testing import MockUpstream

ROUTES = {
    "mock": ("mock", "m"),
    "claude-1": ("claude-1", "mine"),
    "mock/claude-5": ("mock", "claude-5"),
    "claude-5": ("first", "claude-5"),
    "claude-small": ("first", "own"),
    "meta/llama[1m]": ("first", "meta/llama[1m]"),
    "gpt-5": ("first", "own"),
    "my-claude-5": ("second", "my-claude-5"),
    "fast": ("second", "other"),
}
UPSTREAMS = {
    "first": 'model = "own"\nmodels = ["claude-*", "meta/llama[1m]"]\n'
    'aliases = ["gpt-*", "claude-small"]',
    "second": 'model = "other"\nmodels = ["*-5"]\naliases = ["fast"]',
    "claude-1": 'model = "mine"',
}


async def test_upstream_names_come_first_and_then_the_order_of_the_config(door, nursery):
    mock = MockUpstream("Hi.")
    url = await nursery.start(mock.serve)
    tables = [f'[upstreams.{name}]\nurl = "{url}"\n{keys}\n' for name, keys in UPSTREAMS.items()]
    await door.open(["Hi."], extra="".join(tables))
    for name, (upstream, model) in ROUTES.items():
        reply = await door.chat(model=name)
        record = await door.daemon.ask(op="show", id=reply.headers["x-streamsup-id"])
        sent = (door.mock if upstream == "mock" else mock).requests[-1].json["model"]
        assert (name, record["upstream"], sent) == (name, upstream, model)
        assert (await door.request("GET", f"/v1/models/{name}")).json()["id"] == name

    for name in ("Claude-4", "meta/llama1", "", "fst"):
        for reply in await door.chat(model=name), await door.request("GET", f"/v1/models/{name}"):
            assert reply.status_code == 404
    assert "did you mean 'fast'?" in reply.json()["error"]["message"]

    listed = await door.sdk(lambda client: [model.id for model in client.models.list()])
    assert listed[:4] == ["mock", *UPSTREAMS]
    assert listed[-4:] == ["sse", "meta/llama[1m]", "claude-small", "fast"]
