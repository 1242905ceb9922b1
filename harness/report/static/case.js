// The open result, as a finding: what is wrong, where and how large, why, and how to see it again.

const MOST_NAMED = 3;
let opened = null; // the panel's result, with its details once they are unpacked

function commandBox(command) {
  // A line must not break inside a flag.
  const words = command.split(/(\s+)/).map((word) => (/^--[\w-]{1,24}$/.test(word) ? html("span", {}, word) : word));
  const text = html("pre", { tabindex: 0 }, words);
  const copy = button({ class: "copy", "aria-live": "polite" }, "Copy");
  copy.addEventListener("click", async () => {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(command);
    } catch {
      // A page that is served over plain http has no clipboard of that kind.
      getSelection().selectAllChildren(text);
      isCopied = document.execCommand("copy");
    }
    copy.textContent = isCopied ? "Copied" : "Press Ctrl+C";
    setTimeout(() => (copy.textContent = "Copy"), 2000);
  });
  return html("div", { class: "command" }, text, copy);
}

function firstFault(fault, { measures, faults, module }) {
  const wrong = tensorsAt(measures, fault.quantity, fault.step).filter((measure) => measure.wrong);
  const names = wrong.map((measure) => measure.tensor).filter((name) => name !== fault.quantity);
  const more = names.length > MOST_NAMED ? `and ${number(names.length - MOST_NAMED)} more` : "";
  const size = wrong.length && !hasNoSize(wrong[0], faults) && sizeInWords(wrong[0]);
  return [
    html("p", { class: "finding" }, fault.headline),
    facts([
      ["Likely cause", !fault.details.length && fault.cause],
      ...fault.details.map(([label, text]) => [label[0].toUpperCase() + label.slice(1), breakable(text)]),
      ["First module", module.length && [html("code", {}, breakable(module[0] || "the model itself")), `: ${module[1] ?? ""}`]],
      ["How large", size && (wrong.length > 1 ? `at worst ${size}` : size)],
      ["Tensors", names.length && [names.slice(0, MOST_NAMED).map((name) => html("div", {}, html("code", {}, breakable(name)))), more]],
      ["Seen on", fault.ranks.length && `rank${fault.ranks.length > 1 ? "s" : ""} ${fault.ranks.join(", ")}`],
    ]),
  ];
}

function laterFault(fault) {
  const reveal = () => byId("quantity")?.focus();
  const link = linkTo({ quantity: fault.quantity, step: fault.step }, {}, fault.headline, reveal);
  return html("li", {}, link, fault.cause && `: ${fault.cause}`, fault.is_known && " (a known bug explains this one)");
}

function agreement(result, measures) {
  const bounded = measures.filter((measure) => measure.lane === "bounded");
  const closest = bounded.length && `The largest error is ${figure(worstOf(bounded).size)} times its bound.`;
  return [html("p", { class: "finding" }, result.outcome === "agrees" ? "No difference beyond rounding" : "The test passed"), closest && html("p", {}, closest)];
}

function finding(result, details) {
  const [first] = details.faults;
  // The summary of a result that still counts is its first fault, or else its first doubt.
  const isPlain = ["new", "known"].includes(result.group);
  const doubts = details.doubts.filter((doubt) => doubt !== result.summary);
  return [
    result.group === "passed" && agreement(result, details.measures),
    !(first && isPlain) && result.summary && html("p", { class: "finding" }, result.summary),
    first && firstFault(first, details),
    doubts.length && [html("h3", {}, "Could not be checked"), html("ul", {}, doubts.map((doubt) => html("li", {}, doubt)))],
  ];
}

function bugCard(bug, result) {
  const upstream = bug.isLink ? html("a", { href: bug.upstream, rel: "noreferrer" }, bug.upstream) : bug.upstream;
  const kind = !result.excused ? "Looks like a known bug" : bug.cause ? "Known bug" : "Expected to fail";
  const releases = bug.releases && [bug.releases, bug.measured && ` (${bug.measured})`];
  const others = linkTo({ ...NO_FILTERS, ...opening(""), more: "", bug: bug.id }, { title: "List its results" }, bug.id, focusList);
  return html(
    "div",
    { class: "bug" },
    html("p", { class: "faint" }, kind),
    html("h3", {}, bug.title),
    bug.cause && facts([["Cause", bug.cause !== bug.title && bug.cause], ["Releases", releases], ["Upstream", upstream], ["Id", others]]),
  );
}

function caseParts(result, details) {
  const { change, command, message, measures } = details;
  const later = details.faults.slice(1);
  // Without a finding of ours, the output is all that there is to read.
  const isOutputNeeded = !details.faults.length && ["new", "cut", "stale"].includes(result.group);
  const output = message && message !== result.summary &&
    html("details", { open: isOutputNeeded && "" }, html("summary", {}, "Full output"), html("pre", {}, message));
  return [
    html("p", { class: "faint" }, badge(result), " ", result.settings),
    finding(result, details),
    change && [html("h3", {}, `Since the earlier run: ${result.change}`), html("ul", {}, change.notes.map((note) => html("li", {}, capitalised(note))))],
    command && [html("h3", {}, "Run it again"), commandBox(command)],
    change?.bisect.length && [html("h3", {}, "Find where it changed"), change.bisect.map(commandBox)],
    bugsOf(result).map((bug) => bugCard(bug, result)),
    later.length && [html("h3", {}, "Also wrong"), html("ul", {}, later.map(laterFault))],
    measures.length && html("div", { id: "measures" }),
    output,
    html("h3", {}, "Where and when it ran"),
    facts([["Test id", html("code", {}, details.id)], ...details.facts]),
  ];
}

function fillPanel(title, ...parts) {
  const close = button({ id: "close", click: closeCase }, "Close");
  fill(byId("case"), {}, html("div", { class: "head" }, html("h2", {}, title), close), parts);
  byId("case").scrollTop = 0;
}

async function showCase(view, shown) {
  const name = view.get("case");
  const result = BY_NAME.get(name);
  byId("case").hidden = !name;
  document.body.classList.toggle("reading", Boolean(name));
  if (!shown.includes(result)) {
    opened = null;
    if (!name) return fill(byId("case"), {});
    if (!result) return fillPanel("Not in this report", html("p", {}, "No result here has the name ", html("code", {}, name), "."));
    return fillPanel("Hidden by the filters", html("p", {}, linkTo(NO_FILTERS, {}, "Clear them", focusCase), " to see ", html("code", {}, name), "."));
  }
  if (opened?.result !== result) {
    const own = (opened = { result });
    fillPanel(result.title); // or the last one's command would stand under this one's address
    const details = await detailsOf(result);
    if (opened !== own) return;
    own.details = details;
    fillPanel(result.title, caseParts(result, details));
  }
  if (opened.details?.measures.length) showTensors(byId("measures"), opened.details, currentView());
}

// On a phone the panel is the page, and beside the list it must not move the list.
function focusCase() {
  if (!byId("list").offsetParent) scrollTo(0, 0);
  byId("case").focus({ preventScroll: true });
}

async function closeCase() {
  await go(opening(""));
  focusList();
}
