// Signing in, choosing the view that the address names, and keeping it fresh.
//
// A view takes the address's parameters and a context, and returns `load`, which fetches, `draw`,
// which gives its elements, and the `interval` in milliseconds between two loads.

import * as api from "./api.js";
import { h, patch } from "./dom.js";
import { history, live, nodes, upstreams } from "./lists.js";
import { empty, who } from "./parts.js";
import { stream } from "./stream.js";
import { usage } from "./usage.js";

const VIEWS = new Map(Object.entries({ live, history, upstreams, nodes, usage, stream }));
const RETRY = 1000;
const DRAINING = "The daemon is shutting down, and takes no new streams";

const $ = (selector) => document.querySelector(selector);
const main = $("main");
let showing = new AbortController();
let shownName = null;

async function show() {
  showing.abort();
  const { signal } = (showing = new AbortController());
  const isSignedIn = api.token.get() !== null;
  $("#sign-in").hidden = isSignedIn;
  if (!isSignedIn) return clear();

  const [wanted, query] = location.hash.slice(1).split("?");
  const name = VIEWS.has(wanted) ? wanted : "live";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  const context = { signal, status: null, redraw: () => signal.aborted || draw(name, view.draw()) };
  const view = VIEWS.get(name)(Object.fromEntries(new URLSearchParams(query)), context);
  while (!signal.aborted) {
    // A tab that nobody looks at costs the daemon nothing.
    const isWanted = !document.hidden || shownName === null;
    const isFresh = isWanted && (await load(view, context));
    if (isFresh) context.redraw();
    await api.pause(isFresh ? view.interval : RETRY, signal);
  }
}

async function load(view, context) {
  try {
    context.status = await api.get("streams", view.status ?? { limit: 0 }, context.signal);
    const { owner, admin, draining, problems, nodes } = context.status;
    document.body.classList.add("signed-in");
    $("#who").textContent = who(owner) + (admin ? " · admin" : "");
    $("nav [href='#nodes']").hidden = !nodes.length;
    await view.load?.();
    notify([...(draining ? [DRAINING] : []), ...problems].join(". "), false);
    return true;
  } catch (error) {
    if (!context.signal.aborted) complain(error);
    return false;
  }
}

function draw(name, elements) {
  const focused = document.activeElement;
  const isNew = name !== shownName;
  if (isNew) main.replaceChildren();
  patch(main, h("main", elements));
  shownName = name;
  document.title = `${$("main h1").textContent} · streamsup`;
  if (isNew) scrollTo(0, 0);
  // An element loses the focus when it is moved or removed.
  if (isNew || focused !== document.activeElement) {
    (focused.isConnected && !isNew ? focused : main).focus({ preventScroll: true });
  }
}

function complain(error) {
  if (error.status === 401) {
    signOut("That token is not known here. Its key may have been removed.");
  } else if (error.status < 500) {
    notify("", false);
    draw("refusal", [h("h1", "Nothing to show"), empty(error.message)]);
  } else {
    const why = error instanceof api.Refusal ? error.message : "The daemon cannot be reached";
    notify(`${why}. Trying again…`, true);
  }
}

function notify(text, isStale) {
  // A screen reader would read it out again at each change.
  if ($("#notice").textContent !== text) $("#notice").textContent = text;
  main.classList.toggle("stale", isStale);
}

function clear() {
  document.body.classList.remove("signed-in");
  document.title = "Sign in · streamsup";
  main.replaceChildren();
  shownName = null;
  notify("", false);
  $("dialog").close();
  $("#victim").textContent = $("#who").textContent = "";
  $("#token").focus();
}

function signOut(why) {
  api.token.forget();
  $("#refusal").textContent = why;
  show();
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = $("#token").value.trim();
  $("#token").value = $("#refusal").textContent = "";
  if (!/^[ -~]+$/.test(token)) return signOut("A token is one line of ASCII.");
  api.token.set(token);
  show();
});

$("#sign-out").addEventListener("click", () => signOut(""));

// Rows move as streams end, so a click alone could hit the wrong one.
main.addEventListener("click", ({ target: { dataset } }) => {
  if (!dataset.cancel) return;
  $("#confirm").value = dataset.cancel;
  $("#victim").textContent = dataset.name;
  $("#failure").textContent = "";
  $("dialog").showModal();
});

$("#keep").addEventListener("click", () => $("dialog").close());

$("#confirm").addEventListener("click", async ({ target }) => {
  try {
    await api.cancel(target.value);
    $("dialog").close();
  } catch (error) {
    const why = error instanceof api.Refusal ? error.message : "the daemon cannot be reached";
    $("#failure").textContent = `Not cancelled: ${why}.`;
  }
});

// A field's `data-sets` names the parameter of the address that holds its value.
main.addEventListener("input", ({ target: { dataset, value } }) => {
  if (!dataset.sets) return;
  const [name, query] = location.hash.slice(1).split("?");
  const parameters = new URLSearchParams(query);
  if (value) parameters.set(dataset.sets, value);
  else parameters.delete(dataset.sets);
  location.replace(`#${name || "live"}?${parameters}`);
});

addEventListener("hashchange", show);
show();
