// Shows the verdict once, and the rest whenever the address changes.

const MOST_ENVIRONMENTS = 4;
let listed = { filters: null, shown: [] };

function showVerdict() {
  const { headline, tone, alerts, since } = DATA.verdict;
  document.title = `${headline} · shardcheck`;
  fill(
    byId("verdict"),
    { class: tone },
    html("h1", {}, headline),
    alerts.map((alert) => html("p", {}, alert)),
    since && html("p", { id: "since" }, html("b", {}, `Since ${since.date || "the earlier run"}: `), since.lines[0]),
    since?.lines.slice(1).map((line) => html("p", { class: "faint" }, capitalised(line))),
  );
}

function showEnvironments() {
  const lines = DATA.environments.map(({ name, date, host, devices, count, versions, standIns }) => {
    const words = [`${counted(count, "result")} of ${date}`, host, devices, versions, standIns && "with stand-ins for GPU code"];
    return html("p", {}, name && html("b", {}, `${name}: `), words.filter(Boolean).join(" · "));
  });
  const dates = distinct(DATA.environments.map(({ date }) => date)).sort();
  const span = distinct([dates[0], dates.at(-1)]).join(" to ");
  const folded = () => html("details", {}, html("summary", {}, `${lines.length} environments and machines, ${span}`), lines);
  fill(byId("environments"), {}, lines.length > MOST_ENVIRONMENTS ? folded() : lines);
}

function show() {
  const view = currentView();
  const filters = JSON.stringify([...FILTERS, "more"].map((name) => view.get(name)));
  // Opening a result leaves the list alone, and with it the focus and the place on the page.
  if (filters !== listed.filters) {
    const matches = matching(view);
    listed = { filters, shown: admitted(view, matches) };
    showFilters(view, matches);
    showList(view, listed.shown);
    showOverview(listed.shown);
  }
  markOpenEntry(view.get("case"));
  return showCase(view, listed.shown);
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  if (event.key === "Escape" && currentView().has("case")) closeCase();
  if (event.key === "/") {
    event.preventDefault();
    byId("search").focus();
  }
}

showVerdict();
showEnvironments();
buildFilters();
rove(byId("list"), ".entry");
rove(byId("overview"), "button");
byId("skip").addEventListener("click", () => (byId("list").offsetParent ? focusList() : focusCase()));
addEventListener("keydown", onKey);
addEventListener("hashchange", show);
addEventListener("resize", () => {
  const drawn = document.querySelector("#plot svg");
  if (drawn && drawn.width.baseVal.value !== plotWidth()) show();
});
show();
