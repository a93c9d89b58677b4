// What the views share: figures as people read them, and small pieces of the page.

import { h } from "./dom.js";

export const NOTHING = "–";
export const DAY = { month: "short", day: "numeric" };
export const TIME = { hour: "numeric", minute: "2-digit" };

export const number = (value) => value?.toLocaleString("en") ?? NOTHING;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole ? Math.min(100, (100 * part) / whole) : 0}%`;
export const words = (name) => name.replaceAll("_", " ");
export const who = (owner) => owner?.replace(/^key:/, "") ?? NOTHING;

export const rounded = (value) =>
  value?.toLocaleString("en", value < 10_000 ? {} : { notation: "compact" }) ?? NOTHING;

export function duration(seconds) {
  if (seconds == null) return NOTHING;
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60]]) {
    if (seconds >= 3 * size) return `${Math.round(seconds / size)} ${unit}`;
  }
  if (seconds > 0 && seconds < 0.995) return `${Math.round(seconds * 1000)} ms`;
  return `${seconds < 9.95 ? +seconds.toFixed(1) : Math.round(seconds)} s`;
}

export function dollars(value, isEstimate) {
  if (value == null) return "unknown";
  const digits = value > 0 && value < 0.1 ? { maximumSignificantDigits: 2 } : {};
  const text = value.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
  return isEstimate ? `≈ ${text}` : text;
}

export const moment = (time) =>
  new Date(time * 1000).toLocaleString([], { ...DAY, ...TIME, second: "2-digit" });

/** The address of a view, less the parameters that are not set. */
export function address(view, parameters) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, v]) => v != null));
  return query.size ? `#${view}?${query}` : `#${view}`;
}

/** `tone` is a phase, a status or a health, each of which has its colour. */
export const badge = (tone, text = words(tone)) => h("span.badge", { "data-tone": tone }, text);

export const outcome = (end) => [
  badge(end.status),
  h("small", words(end.reason ?? (end.finish === "stop" ? "" : (end.finish ?? "")))),
];

export function phase(stream) {
  const why = stream.blocking_sink ?? (stream.phase === "queued" ? stream.waiting_for : null);
  return [badge(stream.phase), why && h("small", `waits for ${words(why)}`)];
}

/** How much of a limit is used. Near it, the bar changes from its `usual` tone to a warning. */
export function meter(used, limit, usual, text) {
  const tone = used > 0.9 * limit ? "failed" : used > 0.7 * limit ? "timed_out" : usual;
  const bar = h("i", { "data-tone": tone, style: { width: percent(used, limit) } });
  return h("span.budget", h("span.meter", bar), text);
}

export function thinkBudget({ think, think_limit: limit }) {
  if (limit == null) return think ? duration(think) : NOTHING;
  return meter(think, limit, "thinking", `${duration(Math.round(think))} of ${duration(limit)}`);
}

export const deadline = (stream) =>
  stream.clock ? `${words(stream.clock)} in ${duration(stream.deadline)}` : NOTHING;

export function cancelButton({ id, label }) {
  const name = label ? `${label} (${id})` : id;
  const about = { "data-cancel": id, "data-name": name, "aria-label": `Cancel ${name}` };
  return h("button.danger", about, "Cancel");
}

export const streamLink = ({ id, label }) => [
  h("a", { href: address("stream", { id }), title: label }, label || id.slice(0, 8)),
  label ? h("small.id", id.slice(0, 8)) : null,
];

export const target = ({ upstream, model }) => [upstream ?? NOTHING, h("small", model)];

export const tiles = (figures) =>
  h("dl.tiles", figures.map(([name, ...value]) => h("div.card", h("dt", name), h("dd", value))));

export const empty = (text) => h("p.card.empty", text);

/** A column is its heading, a class, and a function from an item to what its cell shows. */
export function table(columns, items, keyOf) {
  const shown = columns.filter(Boolean);
  const row = (item, index) =>
    h(
      "tr",
      { "data-key": keyOf(item, index) },
      shown.map(([name, kind, cell]) => h("td", { class: kind, "data-name": name }, cell(item))),
    );
  const headings = shown.map(([name, kind]) => h("th", { class: kind }, h("span", name)));
  return h("div.card.table", h("table", h("thead", h("tr", headings)), h("tbody", items.map(row))));
}
