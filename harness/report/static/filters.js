// Which results the view admits, and the controls for that.

const FACETS = new Map([
  ...["outcome", "environment", "backend", "engine", "model", "check", "precision"].map((name) => [
    name,
    (result) => (result[name] ? [result[name]] : []),
  ]),
  ["bug", (result) => bugsOf(result).map((bug) => bug.id)],
]);
const VALUES = new Map([...FACETS].map(([name, valuesOf]) => [name, distinct(RESULTS.flatMap(valuesOf)).sort()]));
const FILTERS = ["search", "show", ...FACETS.keys()];
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const ALWAYS_COUNTED = ["new", "known", "not-run", "passed"];

// Such a word asks for that setting, and not for a sentence that mentions it.
const SETTINGS = new Set(
  ["fp32", "fp16", "bf16", ...VALUES.get("engine"), ...VALUES.get("model")].map((word) => word.toLowerCase()),
);

function hasWord(result, word) {
  result.ownText ??= `${result.name} ${result.title} ${result.settings ?? ""}`.toLowerCase();
  if (result.ownText.includes(word)) return true;
  if (SETTINGS.has(word)) return false;
  const bugs = bugsOf(result).flatMap((bug) => [bug.id, bug.title]);
  result.moreText ??= [result.outcome, result.change, result.summary, ...bugs].join(" ").toLowerCase();
  return result.moreText.includes(word);
}

// By all but the group, so that each group's count says what choosing it would show.
function matching(view) {
  const words = (view.get("search") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const chosen = [...FACETS].map(([name, valuesOf]) => [view.get(name), valuesOf]).filter(([value]) => value);
  return RESULTS.filter(
    (result) =>
      chosen.every(([value, valuesOf]) => valuesOf(result).includes(value)) && words.every((word) => hasWord(result, word)),
  );
}

function admitted(view, matches = matching(view)) {
  const group = view.get("show");
  return group ? matches.filter((result) => isIn(result, group)) : matches;
}

function filterBy(changes, how) {
  const view = new URLSearchParams(addressWith(changes).slice(1));
  const stays = admitted(view).includes(BY_NAME.get(view.get("case")));
  return go({ ...changes, more: "", ...(stays ? {} : opening("")) }, how);
}

function buildFilters() {
  for (const name of FACETS.keys()) {
    const change = ({ target }) => filterBy({ [name]: target.value });
    byId("filters").append(html("select", { name, "aria-label": name, change }));
  }
  byId("filters").append(button({ id: "clear", click: () => (filterBy(NO_FILTERS), byId("search").focus()) }, "Clear"));
  byId("filters").addEventListener("submit", (event) => (event.preventDefault(), focusList()));
  // One search is one step of the history, however many keys it took.
  byId("search").addEventListener("input", ({ target }) =>
    filterBy({ search: target.value }, { replace: currentView().has("search") }),
  );
  for (const [group, label] of GROUPS) {
    if (!ALWAYS_COUNTED.includes(group) && !RESULTS.some((result) => isIn(result, group))) continue;
    const click = () => filterBy({ show: currentView().get("show") === group ? "" : group });
    byId("groups").append(button({ value: group, class: group, click }, html("b"), " ", html("span", {}, label)));
  }
}

function showFilters(view, matches) {
  const search = view.get("search") ?? "";
  if (byId("search").value !== search) byId("search").value = search;
  for (const select of byId("filters").querySelectorAll("select")) {
    // An address from another report may ask for what this one lacks, and must be seen to.
    const chosen = view.get(select.name) ?? "";
    const values = distinct([...VALUES.get(select.name), chosen].filter(Boolean));
    const options = values.map((value) => html("option", { value }, value));
    fill(select, {}, html("option", { value: "" }, `Any ${select.name}`), options);
    select.value = chosen;
    select.hidden = !chosen && values.length < (select.name === "bug" ? 1 : 2);
    select.classList.toggle("chosen", Boolean(chosen));
  }
  byId("clear").hidden = !FILTERS.some((name) => view.get(name));
  for (const tile of byId("groups").children) {
    const count = matches.filter((result) => isIn(result, tile.value)).length;
    tile.firstChild.textContent = number(count);
    tile.classList.toggle("none", !count);
    tile.setAttribute("aria-pressed", view.get("show") === tile.value);
  }
}
