// One stream: where its time went, and what it has said.

import * as api from "./api.js";
import { h } from "./dom.js";
import * as p from "./parts.js";

// Characters of each text. A browser takes seconds to lay out many more.
const LONGEST = 100_000;
const REDRAW = 100;

const STAGES = {
  queued: "Queued or backing off",
  connecting: "No output yet",
  thinking: "Thinking",
  answering: "Answering",
};

export function stream({ id = "" }, context) {
  const path = `streams/${/^[0-9a-f]+$/.test(id) ? id : "-"}`;
  const output = new Output();
  let record, request, end, redrawing;

  function take(chunks) {
    for (const chunk of chunks) {
      output.add(chunk);
      // Only this one has the detail.
      if (chunk.type === "end") end = chunk;
    }
    redrawing ??= setTimeout(() => {
      redrawing = null;
      context.redraw();
    }, REDRAW);
  }

  async function load() {
    const latest = await api.get(path, { content: false }, context.signal);
    if (latest.kept && request === undefined) {
      ({ request } = await api.get(path, {}, context.signal));
      api.follow(latest.id, take, context.signal);
    }
    record = latest;
  }

  function draw() {
    const { progress } = record;
    const ending = record.end;
    const detail = ending && (end?.detail ?? ending.detail);
    const state = ending ? p.outcome(ending) : progress ? p.phase(progress.status) : p.badge("queued");
    return h("div", { "data-key": record.id },
      h("div.heading",
        h("div.title", h("h1", record.label || record.id), state),
        !ending && p.cancelButton(record)),
      detail && h("p.card.detail", { "data-tone": ending.status, "data-key": "detail" }, detail),
      h("dl.card.facts", facts(record).map(([name, value]) => h("div", h("dt", name), h("dd", value)))),
      timeline(record),
      record.kept
        ? content(request, output, !ending)
        : p.empty("This stream’s prompt and output are not kept."));
  }
  return { load, draw, interval: 1000 };
}

function facts({ id, owner, upstream, model, created, end, progress }) {
  const known = [
    ["Id", h("span.id", id)],
    ["Key", p.who(owner)],
    ["Upstream", [upstream, model].filter(Boolean).join(" · ")],
    ["Started", p.moment(created)],
  ];
  if (progress) {
    const { status } = progress;
    known.push(
      ["Think budget", p.thinkBudget(status)],
      ["Next deadline", p.deadline(status)],
      ["Last event", status.last_event == null ? p.NOTHING : `${p.duration(status.last_event)} ago`],
      ["Chunks", p.number(status.seq)],
    );
  } else if (end) {
    const { usage, timings } = end;
    known.push(
      ["First token", p.duration(timings.first_token)],
      ["Thinking", p.duration(timings.think)],
      ["Tokens", usage ? `${p.number(usage.input_tokens)} in, ${p.number(usage.output_tokens)} out` : "unknown"],
      ["Cost", p.dollars(end.cost, end.cost_estimated)],
    );
  }
  return known;
}

function timeline({ end, progress }) {
  const { timeline: over = [], running = [], timings } = end ?? progress ?? {};
  const total = timings ? timings.queued + timings.total : 0;
  // A crash leaves no times.
  if (!total) return null;
  const origin = timings.first_attempt ?? timings.queued;
  const attempts = [...over, ...running].sort((a, b) => a.started - b.started);
  const waits = [];
  let busyUntil = 0;
  for (const { started, duration } of attempts) {
    waits.push(["queued", busyUntil, origin + started]);
    busyUntil = Math.max(busyUntil, origin + started + duration);
  }
  if (!running.length && (!end || !over.length || end.status !== "completed")) {
    waits.push(["queued", busyUntil, total]);
  }

  const bar = ([stage, from, to]) =>
    h("i", {
      "data-tone": stage,
      title: `${STAGES[stage]}: ${p.duration(to - from)}`,
      style: { left: p.percent(from, total), width: p.percent(to - from, total) },
    });
  function lane(name, note, stages) {
    const shown = stages.filter(([, from, to]) => to - from > Math.min(0.005, total / 100));
    const spoken = shown.map(([stage, from, to]) => `${STAGES[stage]}: ${p.duration(to - from)}`);
    const track = h("div.track", { role: "img", "aria-label": spoken.join(", ") || "No time" }, shown.map(bar));
    return h("li", h("div", name), track, h("div.verdict", note));
  }
  function attemptLane(attempt, index) {
    const { duration, first_token, first_answer, reason, http_status } = attempt;
    const start = origin + attempt.started;
    const token = start + (first_token ?? duration);
    // The record of an older release does not say when the answer began.
    const isDated = timings.first_attempt == null;
    const answer = isDated ? token : start + (first_answer ?? duration);
    const tone = ["client", "shutdown", "hedged"].includes(reason) ? "cancelled" : "failed";
    const verdict = running.includes(attempt)
      ? p.badge("answering", "running")
      : reason
        ? p.badge(tone, reason === "http" ? `HTTP ${http_status}` : p.words(reason))
        : p.badge("completed");
    const name = [`Attempt ${index + 1}`, h("small", attempt.upstream)];
    return lane(name, [p.duration(duration), verdict], [
      ["connecting", start, token],
      ["thinking", token, answer],
      ["answering", answer, start + duration],
    ]);
  }
  const waited = waits.reduce((sum, [, from, to]) => sum + Math.max(0, to - from), 0);
  const legend = Object.entries(STAGES).map(([tone, text]) => h("span", h("i", { "data-tone": tone }), text));
  return h("section.card.timeline", { "data-key": "timeline" },
    h("div.heading", h("h2", "Timeline"), h("div.legend", legend)),
    h("ol", lane("Queue", p.duration(waited), waits), attempts.map(attemptLane)),
    h("div.axis", [0, total / 2, total].map((time) => h("span", p.duration(time)))));
}

/** What the chunks add up to. Of a long text it keeps the end. */
class Output {
  constructor() {
    this.clear();
  }

  clear() {
    Object.assign(this, { text: "", reasoning: "", refusal: "", calls: [], sources: [] });
  }

  add(chunk) {
    if (["text", "reasoning", "refusal"].includes(chunk.type)) this.append(chunk.type, chunk.text);
    else if (chunk.type === "gap") this.append("text", `[${p.count(chunk.count, "chunk")} missing]`);
    else if (chunk.type === "tool_call") this.calls.push(`${chunk.name}(${chunk.arguments})`);
    else if (chunk.type === "citation") this.sources.push([chunk.title, chunk.url].join(" ").trim());
    else if (chunk.type === "retry" && chunk.discard) this.clear();
  }

  append(kind, text) {
    this[kind] += text;
    if (this[kind].length > 2 * LONGEST) this[kind] = this[kind].slice(-LONGEST - 1);
  }
}

function content(request, output, isLive) {
  const section = (name, text, isOpen) =>
    h("details.card", { "data-key": name, open: isOpen && "" },
      h("summary", name),
      text.length > LONGEST && h("p.hint", "Only its end is shown here. streamsup show has it all."),
      h("div.scroller", { tabindex: 0, role: "region", "aria-label": name },
        h("pre", { dir: "auto" }, text.slice(-LONGEST))));
  const sections = [
    ["Prompt", promptOf(request ?? {}), false],
    ["Reasoning", output.reasoning, true],
    ["Answer", output.text, true],
    ["Refusal", output.refusal, true],
    ["Tool calls", output.calls.join("\n\n"), true],
    ["Sources", output.sources.join("\n"), true],
  ];
  return h("div.content", { "data-key": "content", "data-live": isLive },
    sections.filter(([, text]) => text).map((parts) => section(...parts)));
}

function promptOf({ system, prompt, messages = [] }) {
  const textOf = (content) =>
    Array.isArray(content) ? content.map((part) => part.text ?? `[${part.type}]`).join("\n") : content;
  const said = messages.map(({ role, content }) => `${role}: ${textOf(content) ?? "[tool calls]"}`);
  return [system && `system: ${system}`, prompt, ...said].filter(Boolean).join("\n\n");
}
