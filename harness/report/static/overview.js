// Engines by models, shown while no result is open. A cell filters the list.

const WORST_FIRST = ["new", "cut", "stale", "known", "passed", "not-run"];
// For those who cannot tell the colours apart.
const SIGNS = { new: "×", cut: "…", stale: "+", known: "•", passed: "✓", "not-run": "–" };

function cell(engine, model, results) {
  if (!results) return html("td");
  const groups = groupBy(results, (result) => result.group);
  const present = WORST_FIRST.filter((group) => groups.has(group));
  const counts = present.map((group) => `${GROUPS.get(group).toLowerCase()}: ${groups.get(group).length}`);
  const title = `${engine}, ${model}. ${capitalised(counts.join(", "))}`;
  const click = () => (filterBy({ engine, model }), focusList());
  return html("td", {}, button({ class: `cell ${present[0]}`, title, "aria-label": title, tabindex: -1, click }, SIGNS[present[0]]));
}

function showOverview(shown) {
  const cases = shown.filter((result) => result.engine && result.model && !result.script);
  if (!cases.length) return fill(byId("overview"), {});
  const models = distinct(cases.map((result) => result.model)).sort();
  const engines = groupBy(cases, (result) => result.engine);
  const rows = [...engines.keys()].sort().map((engine) => {
    const own = groupBy(engines.get(engine), (result) => result.model);
    return html("tr", {}, html("th", { scope: "row" }, engine), models.map((model) => cell(engine, model, own.get(model))));
  });
  const short = (model) => model.replace(/.*\.py:/, "");
  const heads = models.map((model) => html("th", { scope: "col", title: model }, html("span", {}, short(model))));
  const legend = WORST_FIRST.filter((group) => cases.some((result) => result.group === group)).map((group) =>
    html("span", {}, html("span", { class: `cell ${group}` }, SIGNS[group]), GROUPS.get(group)),
  );
  fill(
    byId("overview"),
    {},
    html("h2", {}, "The worst result of each engine and model"),
    html("p", { class: "legend faint" }, legend),
    html("div", { class: "wide" }, html("table", {}, html("thead", {}, html("tr", {}, html("td"), heads)), html("tbody", {}, rows))),
  );
  setTabStop(byId("overview"), byId("overview").querySelector("button"));
}
