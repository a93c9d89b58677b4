// The views that are tables: live streams, ended streams, upstreams and nodes.

import * as api from "./api.js";
import { h } from "./dom.js";
import * as p from "./parts.js";

// However many streams there are, a look costs the daemon and the browser about the same.
const MOST_ROWS = 100;

const streamColumns = (status) => [
  ["Stream", "name", p.streamLink],
  status.admin && ["Key", "text", (stream) => p.who(stream.owner)],
  ["Upstream", "text", p.target],
];

export function live({ search }, context) {
  function draw() {
    const { status } = context;
    const columns = [
      ...streamColumns(status),
      ["Phase", "phase", p.phase],
      ["Think budget", "wide", p.thinkBudget],
      ["Chunks", "number minor", (stream) => p.number(stream.seq)],
      ["Quiet", "number minor", (stream) => p.duration(stream.last_event && Math.round(stream.last_event))],
      ["Age", "number", (stream) => p.duration(stream.age)],
      ["Next deadline", "minor", p.deadline],
      ["Action", "action", p.cancelButton],
    ];
    const all = Object.values(status.upstreams);
    const healthy = all.map(healthOf).filter((health) => ["up", "suspect"].includes(health)).length;
    const scope = status.admin ? "" : ", for all keys";
    const hint = "Label, id, key or upstream";
    const field = { type: "search", "data-sets": "search", value: search, maxlength: 256 };
    const none = search ? "No live stream matches that." : "No stream is live at the moment.";
    return [
      h("div.heading", h("h1", "Live streams"), h("input", { ...field, placeholder: hint, "aria-label": `Search by ${hint}` })),
      p.tiles([
        [`Running${scope}`, p.number(status.running)],
        [`Queued${scope}`, p.number(status.queued)],
        ["Upstreams available", h("a", { href: "#upstreams" }, `${healthy} of ${all.length}`)],
        ["Memory held", `${(status.memory_bytes / 1e6).toFixed(1)} MB`],
      ]),
      status.streams.length
        ? p.table(columns, status.streams.slice(0, MOST_ROWS), (stream) => stream.id)
        : p.empty(none),
      status.streams.length > MOST_ROWS &&
        h("p.hint", `These are the first ${MOST_ROWS}. Search to find any other.`),
    ];
  }
  return { status: { limit: MOST_ROWS + 1, search }, draw, interval: 1000 };
}

export function history({ before }, context) {
  let page;

  async function load() {
    page = await api.get("streams", { state: "ended", before }, context.signal);
  }

  function draw() {
    const columns = [
      ...streamColumns(context.status),
      ["Outcome", "phase", ({ end }) => p.outcome(end)],
      ["Started", "", ({ created }) => p.moment(created)],
      ["Took", "number", ({ created, ended }) => p.duration(ended - created)],
      ["Tokens in", "number minor", ({ end }) => p.number(end.usage?.input_tokens)],
      ["Tokens out", "number minor", ({ end }) => p.number(end.usage?.output_tokens)],
      ["Cost", "number", ({ end }) => p.dollars(end.cost, end.cost_estimated)],
    ];
    const older = p.address("history", { before: page.next });
    return [
      h("div.heading", h("h1", "Ended streams"),
        (before || page.next != null) && h("div.tabs",
          before && h("a", { href: "#history" }, "Newest"),
          page.next != null && h("a", { href: older, "data-key": "older" }, "Older"))),
      page.streams.length
        ? p.table(columns, page.streams, (stream) => stream.id)
        : p.empty("No stream has ended yet."),
    ];
  }
  return { load, draw, interval: 3000 };
}

export function upstreams(parameters, context) {
  const draw = () => [
    h("div.heading", h("h1", "Upstreams")),
    h("div.cards", Object.entries(context.status.upstreams).map(upstreamCard)),
  ];
  return { draw, interval: 1000 };
}

export function nodes(parameters, context) {
  const columns = [
    ["Node", "name", (node) => [node.host, h("small", `process ${node.pid}`)]],
    ["State", "phase", (node) => [p.badge(node.state), node.is_this_one && h("small", "answered this page")]],
    ["Running", "number", (node) => p.number(node.running)],
    ["Queued", "number", (node) => p.number(node.queued)],
    ["Started", "", (node) => p.moment(node.started)],
  ];
  const draw = () => [
    h("div.heading", h("h1", "Nodes")),
    context.status.nodes.length
      ? p.table(columns, context.status.nodes, (node) => node.name)
      : p.empty("Only the admins of a cluster have nodes to see."),
  ];
  return { draw, interval: 1000 };
}

function healthOf({ replicas, held }) {
  if (replicas.every((replica) => replica.health === "down")) return "down";
  if (held) return "limited";
  return replicas.every((replica) => replica.health === "up") ? "up" : "suspect";
}

function upstreamCard([name, upstream]) {
  const { held, pace, waiting } = upstream;
  const health = healthOf(upstream);
  const notes = [
    held > 0 && `Paused for ${p.duration(held)} more, as the provider asked.`,
    pace != null && `Paced at ${p.number(+(pace * 60).toPrecision(2))} requests a minute.`,
    ...Object.entries(waiting).map(([why, n]) => `${p.count(n, "stream")} waiting for ${p.words(why)}.`),
  ];
  const replicaRow = ({ health, active, elsewhere, limit, cooldown }, index) =>
    h("li",
      h("span", `Replica ${index}`),
      p.badge(health),
      limit == null
        ? h("span.budget", `${p.number(active + elsewhere)} active`)
        : p.meter(active + elsewhere, limit, "answering", `${p.number(active + elsewhere)} of ${p.number(limit)}`),
      cooldown > 0 && h("small", `Passed over for ${p.duration(cooldown)} more`));
  return h("section.card.upstream", { "data-key": name },
    h("div.heading", h("h2", name), p.badge(health, health === "limited" ? "rate limited" : health)),
    h("p.hint", [upstream.model, upstream.default && "the default"].filter(Boolean).join(" · ")),
    h("dl.facts",
      h("div", h("dt", "Active"), h("dd", p.number(upstream.active))),
      h("div", h("dt", "Queued"), h("dd", p.number(upstream.queued)))),
    h("ul", upstream.replicas.map(replicaRow)),
    notes.filter(Boolean).map((note) => h("p.note", note)));
}
