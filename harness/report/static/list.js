// The list of results. It holds only the first of each section, since a night has thousands.

const [FIRST_URGENT, FIRST_OTHERS, MORE] = [30, 8, 200];

const badge = (result) => html("span", { class: `badge ${result.regressed ? "new" : result.group}` }, result.outcome);

function entry(result) {
  const place = ["environment", "backend"].filter((name) => VALUES.get(name).length > 1).map((name) => result[name]);
  const said = result.group === "known" ? bugsOf(result).map((bug) => bug.title).join("; ") : result.summary;
  const parts = [
    html("span", { class: "head" }, html("b", {}, result.title), " ", badge(result)),
    html("span", { class: "faint" }, [...place, result.settings].filter(Boolean).join(" · ")),
    said && html("span", {}, said),
  ];
  const attributes = { class: "entry", tabindex: -1, "data-name": result.name };
  return html("li", {}, linkTo(opening(result.name), attributes, parts, focusCase));
}

function showList(view, shown) {
  const sections = groupBy(shown, (result) => result.change ?? result.group);
  const asked = (view.get("more") ?? "").split(",").filter(Boolean);
  const nodes = [...sections].map(([key, results]) => {
    const isUrgent = results[0].regressed || ["new", "cut"].includes(key);
    const first = sections.size === 1 ? MORE : isUrgent ? FIRST_URGENT : FIRST_OTHERS;
    const length = first + MORE * asked.filter((each) => each === key).length;
    const rest = results.length - length;
    const label = rest > MORE ? `Show ${MORE} more of ${number(rest)}` : `Show ${rest} more`;
    const more = () =>
      linkTo({ more: [...asked, key].join(",") }, { class: "entry more", tabindex: -1 }, label, () =>
        entryOf(results[length].name).focus(),
      );
    const heading = html("h2", {}, GROUPS.get(key) ?? capitalised(key), " ", html("span", { class: "faint" }, number(results.length)));
    return [heading, html("ul", {}, results.slice(0, length).map(entry), rest > 0 && html("li", {}, more()))];
  });
  fill(byId("list"), {}, nodes, !shown.length && html("p", {}, "No result matches the filters."));
  const isAll = shown.length === RESULTS.length;
  byId("count").textContent = (isAll ? "" : `${number(shown.length)} of `) + counted(RESULTS.length, "result");
  setTabStop(byId("list"), byId("list").querySelector(".entry"));
}

const entryOf = (name) => [...byId("list").querySelectorAll(".entry")].find((node) => node.dataset.name === name);
const focusList = () => (byId("list").querySelector('[tabindex="0"]') ?? byId("search")).focus();

function markOpenEntry(name) {
  byId("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
  const open = entryOf(name);
  if (!open) return;
  open.setAttribute("aria-current", "true");
  setTabStop(byId("list"), open);
}
