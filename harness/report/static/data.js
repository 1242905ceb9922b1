// The results, as harness/report/index.py and details.py wrote them.

const DATA = JSON.parse(byId("data").textContent);
const RESULTS = DATA.results.map((result, place) => ({ place, bugs: [], ...result }));
const BY_NAME = new Map(RESULTS.map((result) => [result.name, result]));
const bugsOf = (result) => result.bugs.map((place) => DATA.bugs[place]);

// Beside earlier results, "new" would be taken to mean "since then".
const GROUPS = new Map([
  ["changed", "Changed"],
  ["new", DATA.verdict.since ? "Unexplained failures" : "New failures"],
  ["cut", "Cut short"],
  ["stale", "Expected to fail, but did not"],
  ["known", "Known failures"],
  ["not-run", "Did not run"],
  ["passed", "Passed"],
]);
const isIn = (result, group) => (group === "changed" ? Boolean(result.change) : result.group === group);

async function detailsOf(result) {
  const packed = byId("details").children[Math.floor(result.place / DATA.batch)].textContent;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const details = (await new Response(stream).json())[result.place % DATA.batch];
  return { faults: [], module: [], doubts: [], ...details, measures: details.measures ? rowsOf(details.measures) : [] };
}

function rowsOf(columns) {
  const numbers = (text) => text.split(" ").map((word) => Number(word.replace("inf", "Infinity")));
  const [errors, bounds, wrong] = [numbers(columns.error), numbers(columns.bound), new Set(columns.wrong)];
  return columns.step.map((step, at) => {
    const [error, bound] = [errors[at], bounds[at]];
    const isFinite = Number.isFinite(error) && Number.isFinite(bound);
    const lane = !isFinite ? "not-finite" : error === 0 ? "zero" : bound === 0 ? "exact" : "bounded";
    const quantity = columns.names[columns.quantity[at]];
    const tensor = columns.names[columns.tensor[at]] || quantity;
    // What is plotted. Without a bound there is no ratio, and the error stands for itself.
    const size = lane === "bounded" ? error / bound : isFinite ? error : 0;
    return { quantity, tensor, step, error, bound, lane, size, wrong: wrong.has(at) };
  });
}

const LANES = ["not-finite", "exact", "bounded", "zero"];
const worstFirst = (a, b) => b.wrong - a.wrong || LANES.indexOf(a.lane) - LANES.indexOf(b.lane) || b.size - a.size;

function figure(value) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : "inf";
  const rounded = Number(value.toPrecision(3));
  const isPlain = rounded === 0 || (rounded >= 1e-3 && rounded < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential().replace("+", "");
}

function sizeInWords({ lane, error, bound, size }) {
  if (lane === "not-finite") return Number.isFinite(error) ? `a bound of ${figure(bound)}` : `an error of ${figure(error)}`;
  if (bound === 0) return `an error of ${figure(error)}, where it must be exact`;
  return `an error of ${figure(error)}, which is ${figure(size)} times the bound of ${figure(bound)}`;
}
