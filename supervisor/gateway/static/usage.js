// Spending and outcomes over time, as stacked columns.

import * as api from "./api.js";
import { h } from "./dom.js";
import * as p from "./parts.js";

const HOUR = 3600;
const DAY = 24 * HOUR;
// Each has its name, the seconds in one column, and the number of columns.
const RANGES = new Map([
  ["1h", ["Hour", 120, 30]],
  ["24h", ["Day", HOUR, 24]],
  ["7d", ["Week", 6 * HOUR, 28]],
  ["30d", ["30 days", DAY, 30]],
]);
const GROUPINGS = new Map([["user", "Key"], ["upstream", "Upstream"], ["model", "Model"]]);
const STATUSES = [
  ["completed", "Completed"],
  ["cancelled", "Cancelled"],
  ["timed_out", "Timed out"],
  ["failed", "Failed"],
];
const COLOURS = 6;
const MOST_ROWS = 100;

/** A sum of what is known, which is null if nothing is. */
function sum(groups, figure) {
  const known = groups.filter((group) => group[figure] != null);
  return known.length ? known.reduce((total, group) => total + group[figure], 0) : null;
}

const costOf = (groups) => (groups.length ? sum(groups, "cost") : 0);

export function usage({ range, by, only }, context) {
  range = RANGES.has(range) ? range : "24h";
  by = GROUPINGS.has(by) ? by : "user";
  const [, every, columns] = RANGES.get(range);
  const nameOf = ({ name }) => (by === "user" ? p.who(name) : (name ?? p.NOTHING));
  const link = (changes) => p.address("usage", { range, by, only, ...changes });
  let groups, budgets, starts;

  async function load() {
    const first = (Math.floor(api.now() / every) - columns + 1) * every;
    // A little more than is shown, since the two clocks differ.
    const query = { by, every, since: Math.ceil(api.now() - first) + 60 };
    const found = [];
    do {
      const page = await api.get("usage", query, context.signal);
      query.after = page.groups.at(-1)?.after;
      budgets = page.budgets;
      found.push(...page.groups.filter((group) => group.start >= first));
    } while (query.after != null);
    groups = found;
    starts = Array.from({ length: columns }, (_, index) => first + index * every);
  }

  function draw() {
    const weight = (rows) => [costOf(rows) ?? -1, sum(rows, "streams")];
    const names = [...Map.groupBy(groups, (group) => group.name).values()]
      .map((rows) => ({ name: nameOf(rows[0]), id: rows[0].name ?? "", rows, weight: weight(rows) }))
      .sort((a, b) => b.weight[0] - a.weight[0] || b.weight[1] - a.weight[1]);
    names.forEach((entry, rank) => (entry.tone = rank < COLOURS ? `series-${rank}` : "cancelled"));
    const chosen = names.filter(({ id }) => only == null || id === only);
    const shown = chosen.flatMap(({ rows }) => rows);

    const spenders = [...Map.groupBy(chosen, ({ tone }) => tone)].map(([tone, entries]) => ({
      tone,
      name: entries.length > 1 ? `${entries.length} others` : entries[0].name,
      rows: entries.flatMap(({ rows }) => rows),
      value: costOf,
    }));
    const outcomes = STATUSES.map(([tone, name]) => (
      { tone, name, rows: shown, value: (rows) => sum(rows, tone) ?? 0 }
    ));
    const tabs = (label, choices, current, change) =>
      h("div.tabs", { role: "group", "aria-label": label }, choices.map(([value, name]) =>
        h("a", { href: link(change(value)), "aria-current": value === current && "true" }, name)));
    const heading = h("div.heading",
      h("h1", "Usage", only != null && ` of ${nameOf({ name: only || null })}`),
      h("div.choices",
        only != null && h("div.tabs", { "data-key": "all" }, h("a", { href: link({ only: null }) }, "Show all")),
        tabs("Group by", [...GROUPINGS], by, (by) => ({ by, only: null })),
        tabs("Range", [...RANGES].map(([value, [name]]) => [value, name]), range, (range) => ({ range }))));
    const limits = budgetCard(budgets.filter(({ owner }) => by !== "user" || (only ?? owner) === owner));
    if (!shown.length) return [heading, p.empty("No stream has ended in this time."), limits];

    const streams = sum(shown, "streams");
    const unknown = sum(shown, "cost_unknown");
    const tokens = `${p.rounded(sum(shown, "input_tokens"))} / ${p.rounded(sum(shown, "output_tokens"))}`;
    return [
      heading,
      p.tiles([
        ["Spent", spent(shown), unknown > 0 && h("small", `and ${p.count(unknown, "stream")} of unknown cost`)],
        ["Streams", p.number(streams)],
        ["Completed", `${Math.floor((1000 * sum(shown, "completed")) / streams) / 10}%`],
        ["Tokens in / out", tokens],
      ]),
      h("div.plots",
        plot("Spending", spenders, p.dollars, 0.0001, starts, every),
        plot("Outcomes", outcomes, p.number, 1, starts, every)),
      p.table([
        [GROUPINGS.get(by), "name", ({ name, id, tone }) =>
          [h("i.swatch", { "data-tone": tone }), h("a", { href: link({ only: id }) }, name)]],
        ["Spent", "number", ({ rows }) => spent(rows)],
        ["Streams", "number", ({ rows }) => p.number(sum(rows, "streams"))],
        ...STATUSES.map(([status, name]) =>
          [name, "number", ({ rows }) => p.number(sum(rows, status))]),
        ["Tokens in", "number minor", ({ rows }) => p.rounded(sum(rows, "input_tokens"))],
        ["Tokens out", "number minor", ({ rows }) => p.rounded(sum(rows, "output_tokens"))],
      ], chosen.slice(0, MOST_ROWS), ({ id }) => id),
      chosen.length > MOST_ROWS && h("p.hint", `These are the ${MOST_ROWS} that spent most.`),
      limits,
    ];
  }
  return { load, draw, interval: 15_000 };
}

function budgetCard(budgets) {
  const row = ({ owner, period, limit, spent, renews }) =>
    h("li",
      h("span", h("b", p.who(owner)), period === "day" ? " today" : " this month"),
      p.meter(spent, limit, "answering", `${p.dollars(spent)} of ${p.dollars(limit)}`),
      h("small", `Renews in ${p.duration(renews - api.now())}`));
  return budgets.length > 0 && h("section.card.budgets", h("h2", "Budgets"), h("ul.cards", budgets.map(row)));
}

function spent(rows) {
  const cost = costOf(rows);
  const text = p.dollars(cost, sum(rows, "cost_estimated") > 0);
  return cost != null && sum(rows, "cost_unknown") > 0 ? `${text} +` : text;
}

/** Each of `series` has `rows`, of which `value` makes a figure. `step` is the finest gridline. */
function plot(title, series, format, step, starts, every) {
  const byStart = series.map(({ rows }) => Map.groupBy(rows, (row) => row.start));
  const stacks = starts.map((start) =>
    series.map(({ value }, index) => value(byStart[index].get(start) ?? [])));
  const half = roundUp(Math.max(step, ...stacks.map((stack) => stack.reduce((a, b) => a + b, 0) / 2)));
  const entry = ({ tone, name }, value) =>
    h("span", h("i", { "data-tone": tone }), h("bdi", name), h("b", format(value)));

  const column = (stack, index) =>
    h("div.column", { tabindex: index === starts.length - 1 ? 0 : -1, role: "listitem" },
      series.map(({ tone }, at) =>
        stack[at] > 0 && h("i", { "data-tone": tone, style: { height: p.percent(stack[at], 2 * half) } })),
      h(index < starts.length / 2 ? "div.tip.right" : "div.tip.left",
        h("strong", period(starts[index], every, true)),
        series.map((one, at) => stack[at] !== 0 && entry(one, stack[at]))));
  const marks = [starts[0], starts[starts.length / 2], starts.at(-1)];
  return h("section.card.plot",
    h("h2", title),
    h("div.chart",
      h("div.scale", [2 * half, half, 0].map((value) => h("span", format(value)))),
      h("div.columns", { role: "list", "aria-label": title }, stacks.map(column)),
      h("div.axis", marks.map((start) => h("span", period(start, every, false))))),
    h("div.legend", series.map((one) => entry(one, one.value(one.rows)))));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * power >= value) * power;
}

/** Days are those of the UTC calendar, by which budgets renew. Other times are local. */
function period(start, every, inFull) {
  const write = (style) => new Date(start * 1000).toLocaleString([], style);
  if (every === DAY) return write({ ...p.DAY, timeZone: "UTC" }) + (inFull ? ", UTC" : "");
  return inFull ? `From ${write({ ...p.DAY, ...p.TIME })}` : write(every > HOUR ? p.DAY : p.TIME);
}

// A plot is one stop for the Tab key, and the arrows move within it.
addEventListener("keydown", (event) => {
  const side = { ArrowLeft: "previousSibling", ArrowRight: "nextSibling" }[event.key];
  if (!side || event.altKey || !event.target.matches(".column")) return;
  event.preventDefault();
  event.target[side]?.focus();
});
