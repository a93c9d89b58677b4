// Elements from values. Nothing here parses HTML, so text always stays text.

/** `h("td.number", {title}, …children)`. The properties are optional, and empty values vanish. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const { style = {}, ...attributes } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  Object.assign(element.style, style);
  element.append(...rest.flat(Infinity).filter(isPresent));
  return element;
}

const isPresent = (value) => value != null && value !== false;

/**
 * Make the children of `old` like those of `fresh`. The nodes that are there stay, and with them
 * the focus, the selection and the scroll position. A `data-key` says which node is which.
 */
export function patch(old, fresh) {
  const identify = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = Map.groupBy(old.childNodes, identify);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(identify(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) update(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  // Whether a <details> is open is up to the reader.
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // What is being typed is newer than what was drawn.
  if (old instanceof HTMLInputElement && old !== document.activeElement) old.value = fresh.value;
  patch(old, fresh);
}
