// Builds elements. Children that are strings become text nodes, so nothing of a user's is parsed.

const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];
const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

function groupBy(values, keyOf) {
  const groups = new Map();
  for (const value of values) {
    const key = keyOf(value);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(value);
  }
  return groups;
}

// A child that is false, empty or missing is left out, and so is an attribute.
function fill(node, attributes, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value !== undefined) node.setAttribute(name, value);
  }
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const button = (attributes, ...children) => html("button", { type: "button", ...attributes }, children);

function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return html("dl", {}, given.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

// Makes many items one stop of the Tab key, among which the arrow keys move.
function rove(container, selector) {
  container.addEventListener("focusin", ({ target }) => {
    if (target.matches(selector)) setTabStop(container, target);
  });
  container.addEventListener("keydown", (event) => {
    const items = [...container.querySelectorAll(selector)];
    const at = items.indexOf(event.target);
    const moves = { ArrowDown: at + 1, ArrowRight: at + 1, ArrowUp: at - 1, ArrowLeft: at - 1, Home: 0, End: items.length - 1 };
    if (at < 0 || event.altKey || event.metaKey || !(event.key in moves)) return;
    event.preventDefault();
    items[moves[event.key]]?.focus();
  });
}

function setTabStop(container, item) {
  container.querySelector('[tabindex="0"]')?.setAttribute("tabindex", "-1");
  item?.setAttribute("tabindex", "0");
}
