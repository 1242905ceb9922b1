"use strict";

const records = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const distinct = (values) => [...new Set(values)];

// Children that are strings become text nodes, so nothing of a user's is ever parsed.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// In the order of the legend: a colour's class, and a sign for those who cannot tell colours apart.
const LOOKS = new Map([
  ["damaged", ["broken", "#"]],
  ["diverges", ["bad", "×"]],
  ["crashes", ["broken", "!"]],
  ["fails", ["broken", "!"]],
  ["cannot judge", ["broken", "?"]],
  ["stale ledger", ["broken", "+"]],
  ["unfinished", ["absent", "…"]],
  ["skipped", ["absent", "–"]],
  ["left over", ["absent", "<"]],
  ["known bug", ["known", ""]],
  ["agrees", ["sound", ""]],
  ["passes", ["sound", ""]],
]);
const labelOf = (record) =>
  record.left_over ? "left over" : record.stale_ledger ? "stale ledger" : record.known ? "known bug" : record.outcome;
const rank = (record) => [...LOOKS.keys()].indexOf(labelOf(record));
const hasBackends = distinct(records.map((record) => record.backend)).filter(Boolean).length > 1;
const placeOf = (record) => [record.row, hasBackends && record.backend].filter(Boolean).join(", ");
const nameOf = (record) =>
  (placeOf(record) ? `${record.id} [${placeOf(record)}]` : record.id) +
  (record.left_over ? ` in ${record.run.id || record.time}` : "");
const FACETS = {
  row: (record) => record.row,
  backend: (record) => record.backend,
  engine: (record) => record.case.engine,
  model: (record) => record.case.model,
  check: (record) => record.case.check,
  precision: (record) => record.case.precision,
};
let selected = null;

function mark(tag, label, attributes = {}) {
  const [colour, sign] = LOOKS.get(label);
  return html(tag, { class: `mark ${colour}`, ...attributes }, sign);
}

function showHeader() {
  const counted = records.filter((record) => !record.left_over && record.outcome !== "damaged");
  for (const row of distinct(counted.map(placeOf))) {
    const own = counted.filter((record) => placeOf(record) === row);
    const facts = [
      ...distinct(own.map((record) => record.devices)),
      ...distinct(own.flatMap((record) => Object.entries(record.versions).map((pair) => pair.join(" ")))).sort(),
      own.some((record) => record.stand_ins.length) ? "with stand-ins" : "",
      own.map((record) => record.time).sort().at(-1),
    ];
    byId("environments").append(html("div", {}, row ? `${row}: ` : "", facts.filter(Boolean).join(" · ")));
  }
  for (const [name, valueOf] of Object.entries(FACETS)) {
    const values = distinct(records.map(valueOf)).filter(Boolean).sort();
    if (values.length < 2) continue;
    const choices = values.map((value) => html("option", { value }, value));
    const every = html("option", { value: "" }, `every ${name}`);
    byId("filters").append(html("select", { name, "aria-label": name }, every, choices));
  }
  for (const label of LOOKS.keys()) {
    const count = records.filter((record) => labelOf(record) === label).length;
    const box = html("input", { type: "checkbox", value: label, checked: "" });
    if (count) byId("outcomes").append(html("label", {}, box, mark("span", label), `${count} ${label}`));
  }
}

function filtered() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const chosen = [...byId("filters").querySelectorAll("select")].filter((select) => select.value);
  const labels = [...byId("outcomes").querySelectorAll(":checked")].map((box) => box.value);
  return records.filter((record) => {
    const text = `${nameOf(record)} ${record.known} ${record.message}`.toLowerCase();
    return (
      labels.includes(labelOf(record)) &&
      chosen.every((select) => FACETS[select.name](record) === select.value) &&
      words.every((word) => text.includes(word))
    );
  });
}

function button(record) {
  const title = `${nameOf(record)}: ${labelOf(record)}`;
  const node = mark("button", labelOf(record), { title, "aria-label": title });
  if (record === selected) node.setAttribute("aria-current", "true");
  node.addEventListener("click", () => {
    byId("matrix").querySelector("[aria-current]")?.removeAttribute("aria-current");
    node.setAttribute("aria-current", "true");
    history.replaceState(null, "", `#${encodeURIComponent(nameOf(record))}`);
    showDetail(record);
  });
  return node;
}

function grid(shown, rowOf, columnOf) {
  const columns = distinct(shown.map(columnOf)).sort();
  const heads = columns.map((column) => html("th", { scope: "col" }, html("span", {}, column)));
  const rows = distinct(shown.map(rowOf)).sort().map((row) => {
    const own = shown.filter((record) => rowOf(record) === row).sort((a, b) => rank(a) - rank(b));
    const cells = columns.map((column) => html("td", {}, own.filter((r) => columnOf(r) === column).map(button)));
    return html("tr", {}, html("th", { scope: "row" }, row), cells);
  });
  const head = columns.some(Boolean) ? html("thead", {}, html("tr", {}, html("td"), heads)) : "";
  return html("table", {}, head, html("tbody", {}, rows));
}

function showMatrix() {
  const shown = filtered();
  const hasRows = distinct(records.map(placeOf)).length > 1;
  const inRow = (record, name) => (hasRows && placeOf(record) ? `${name} [${placeOf(record)}]` : name);
  const cases = shown.filter(FACETS.engine);
  const others = shown.filter((record) => !record.case.engine);
  byId("matrix").replaceChildren(
    html("p", { class: "faint", id: "count" }, `${shown.length} of ${records.length} results`),
    cases.length ? grid(cases, (record) => inRow(record, record.case.engine), FACETS.model) : "",
    others.length ? grid(others, (record) => inRow(record, record.id.split("::")[0]), () => "") : "",
  );
}

async function measuresOf(record) {
  const bytes = Uint8Array.from(atob(record.measures), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(stream).json()).map(([quantity, tensor, step, error, bound]) => {
    // What is not a number, or had to be exact, is beyond any bound.
    const share = Number(error) === 0 ? 0 : Number(error) / Number(bound);
    return { quantity, tensor: tensor || quantity, step, error, bound, share: share >= 0 ? share : Infinity };
  });
}

// One line a tensor, and one dot a step, at its error as a multiple of its bound.
function plot(measures) {
  const [width, left, right, top, line] = [560, 190, 16, 44, 15];
  const tensors = distinct(measures.map((measure) => measure.tensor));
  const steps = distinct(measures.map((measure) => measure.step)).sort((a, b) => a - b);
  const powers = measures.map((measure) => Math.log10(measure.share)).filter(Number.isFinite);
  const least = Math.max(Math.floor(powers.reduce((a, b) => Math.min(a, b), -2)), -4);
  const most = Math.min(Math.ceil(powers.reduce((a, b) => Math.max(a, b), 1)), 8);
  const x = (power) => left + ((Math.min(Math.max(power, least), most) - least) / (most - least)) * (width - left - right);
  const y = (tensor) => top + line * (tensors.indexOf(tensor) + 0.5);
  const colour = (step) => `hsl(${215 - (185 * steps.indexOf(step)) / Math.max(steps.length - 1, 1)} 70% 45%)`;
  const bottom = top + line * tensors.length;

  const parts = [svg("rect", { class: "beyond", x: x(0), y: top, width: x(most) - x(0), height: bottom - top })];
  for (let power = least; power <= most; power++) {
    parts.push(svg("line", { class: power ? "" : "bound", x1: x(power), x2: x(power), y1: top - 4, y2: bottom }));
    parts.push(svg("text", { x: x(power), y: top - 8, "text-anchor": "middle" }, power ? `1e${power}` : "bound"));
  }
  const every = Math.ceil(steps.length / 10);
  steps.filter((_, index) => index % every === 0).forEach((step, index) => {
    parts.push(svg("circle", { cx: 6 + 55 * index, cy: 10, r: 4, fill: colour(step) }));
    parts.push(svg("text", { x: 13 + 55 * index, y: 14 }, `step ${step}`));
  });
  for (const tensor of tensors) {
    const label = tensor.length > 32 ? `…${tensor.slice(-31)}` : tensor;
    parts.push(svg("text", { x: left - 10, y: y(tensor) + 4, "text-anchor": "end" }, label, svg("title", {}, tensor)));
  }
  for (const { tensor, step, error, bound, share } of measures) {
    const title = svg("title", {}, `${tensor}, step ${step}: error ${error}, bound ${bound}`);
    parts.push(svg("circle", { cx: x(Math.log10(share)), cy: y(tensor), r: 4, fill: colour(step), opacity: 0.8 }, title));
  }
  return svg("svg", { viewBox: `0 0 ${width} ${bottom + 6}`, role: "img", "aria-label": "Error against bound" }, parts);
}

async function showDetail(record) {
  selected = record;
  const repeat = record.message.includes(record.command) ? "" : `repeat: ${record.command}`;
  byId("detail").replaceChildren(
    html("h2", {}, mark("span", labelOf(record)), ` ${nameOf(record)}: ${record.outcome}`),
    html("pre", {}, [record.known && `known: ${record.known}`, record.message, repeat].filter(Boolean).join("\n")),
  );
  if (!record.measures) return;
  const measures = await measuresOf(record);
  if (selected !== record) return;
  const quantities = distinct(measures.map((measure) => measure.quantity));
  const choice = html("select", { "aria-label": "quantity" }, quantities.map((value) => html("option", { value }, value)));
  choice.value = [...record.findings, "gradient", ...quantities].find((name) => quantities.includes(name));
  const figure = html("div", { id: "plot" });
  const draw = () => figure.replaceChildren(plot(measures.filter((measure) => measure.quantity === choice.value)));
  choice.addEventListener("input", draw);
  draw();
  byId("detail").append(html("p", {}, "Error against bound, by tensor and step: ", choice), figure);
}

const linked = records.find((record) => `#${encodeURIComponent(nameOf(record))}` === location.hash);
const worst = (a, b) => rank(a) - rank(b) || Boolean(b.measures) - Boolean(a.measures);
showHeader();
showDetail(linked ?? [...records].sort(worst)[0]);
showMatrix();
document.querySelector("header").addEventListener("input", showMatrix);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
