// One quantity's errors: a column for each step, so that no step hides another, and a dot for each
// tensor. Errors that cannot be held against a bound have lanes of their own.

const PLOT = { left: 52, right: 8, title: 22, pad: 7, foot: 36, mostDots: 3000 };
const LANE_LOOKS = {
  "not-finite": { title: "NaN or infinite", height: 14 },
  exact: { title: "Must be exact: size of the error", height: 80 },
  bounded: { title: "Error as a multiple of its bound", height: 150 },
  zero: { title: "No error at all", height: 14 },
};

// From one power of ten to another, around every value. A lane of ratios always shows the bound.
function logAxis(measures, lane) {
  const powers = measures.map((measure) => Math.log10(measure.size)).concat(lane === "bounded" ? [0] : []);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b)));
  const high = Math.floor(powers.reduce((a, b) => Math.max(a, b))) + 1;
  const every = Math.ceil((high - low) / (lane === "bounded" ? 7 : 3));
  const [least, most] = [Math.floor(low / every) * every, Math.ceil(high / every) * every];
  const ticks = Array.from({ length: (most - least) / every + 1 }, (_, at) => least + at * every);
  return { ticks, shareOf: (power) => (most - power) / (most - least) };
}

function laneParts(lane, measures, top, width, xOf) {
  const { title, height } = LANE_LOOKS[lane];
  const [start, end] = [PLOT.left, width - PLOT.right];
  const parts = [svg("text", { class: "title", x: 0, y: top + 13 }, title)];
  const inner = top + PLOT.title + PLOT.pad;
  let yOf = () => inner + height / 2;
  if (lane === "exact" || lane === "bounded") {
    const axis = logAxis(measures, lane);
    const yOfPower = (power) => inner + height * axis.shareOf(power);
    yOf = (measure) => yOfPower(Math.log10(measure.size));
    for (const power of axis.ticks) {
      const [y, isBound] = [yOfPower(power), lane === "bounded" && power === 0];
      const short = Math.abs(power) > 3 ? `1e${power}` : figure(Number(`1e${power}`));
      const label = isBound ? "bound" : short + (lane === "bounded" ? "×" : "");
      parts.push(svg("line", { class: isBound && "bound", x1: start, x2: end, y1: y, y2: y }));
      parts.push(svg("text", { x: start - 6, y: y + 4, "text-anchor": "end" }, label));
    }
  } else {
    parts.push(svg("line", { x1: start, x2: end, y1: yOf(), y2: yOf() }));
  }
  for (const measure of measures) {
    const hint = svg("title", {}, `${measure.tensor}, step ${measure.step}: ${sizeInWords(measure)}`);
    const place = { cx: xOf(measure), cy: yOf(measure), r: 3.2, "data-step": measure.step };
    parts.push(svg("circle", { class: measure.wrong ? "wrong" : "right", ...place }, hint));
  }
  return { node: svg("g", { class: `lane ${lane}` }, parts), bottom: inner + height + PLOT.pad };
}

// Of a long run, each step keeps its worst dot in each lane, and the steps in `whole` keep all.
function thinned(measures, whole) {
  if (measures.length <= PLOT.mostDots) return measures;
  const columns = groupBy(measures, (measure) => `${measure.step} ${measure.lane}`);
  return [...columns.values()].flatMap((own) => (whole.includes(own[0].step) ? own : own.sort(worstFirst)[0]));
}

function stepLabels(steps, firstBad, centreOf, column, width, y) {
  const room = 12 + 7 * String(steps.at(-1)).length;
  const every = Math.ceil(room / column);
  const isClear = (step) => firstBad === undefined || Math.abs(centreOf(step) - centreOf(firstBad)) >= Math.min(room, column * every);
  const label = (step, kind) => svg("text", { class: kind, x: centreOf(step), y, "text-anchor": "middle" }, String(step));
  const labels = steps.filter((step, at) => at % every === 0 && step !== firstBad && isClear(step)).map((step) => label(step));
  labels.push(svg("text", { x: PLOT.left - 6, y, "text-anchor": "end" }, "step"));
  if (firstBad === undefined) return labels;
  const x = Math.min(centreOf(firstBad), width - 45);
  return [labels, label(firstBad, "first-bad"), svg("text", { class: "first-bad", x, y: y + 15, "text-anchor": "middle" }, "first bad step")];
}

function plot(measures, { steps, chosen, firstBad, width, pick }) {
  const column = (width - PLOT.left - PLOT.right) / steps.length;
  const places = (values) => new Map(values.map((value, at) => [value, at]));
  const [stepPlaces, tensorPlaces] = [places(steps), places(distinct(measures.map((measure) => measure.tensor)))];
  const centreOf = (step) => PLOT.left + column * (stepPlaces.get(step) + 0.5);
  const xOf = ({ step, tensor }) => centreOf(step) + 0.7 * column * ((tensorPlaces.get(tensor) + 0.5) / tensorPlaces.size - 0.5);

  const drawn = thinned(measures, [chosen, firstBad]);
  // Where columns are narrower than a dot, what is drawn last is what is seen.
  const turn = (measure) => measure.wrong + 2 * (measure.step === firstBad);
  const byLane = groupBy([...drawn].sort((a, b) => turn(a) - turn(b)), (measure) => measure.lane);
  let bottom = 0;
  const lanes = LANES.filter((lane) => byLane.has(lane)).map((lane) => {
    const parts = laneParts(lane, byLane.get(lane), bottom, width, xOf);
    bottom = parts.bottom;
    return parts.node;
  });
  const band = Math.max(column, 2);
  const mark = svg("rect", { class: "chosen", x: centreOf(chosen) - band / 2, y: PLOT.title, width: band, height: bottom - PLOT.title + 18, rx: 4 });
  const click = ({ clientX, currentTarget }) => {
    const step = steps[Math.floor((clientX - currentTarget.getBoundingClientRect().left - PLOT.left) / column)];
    if (step !== undefined) pick(step);
  };
  const label = `Errors by step. ${firstBad === undefined ? "None is out of bounds" : `The first bad step is ${firstBad}`}.`;
  const attributes = { width, height: bottom + PLOT.foot, role: "img", "aria-label": label, click };
  const dots = drawn === measures ? "A dot is one tensor" : "A dot is a step's worst tensor; the chosen step and the first bad one show all";
  return [
    svg("svg", attributes, mark, lanes, stepLabels(steps, firstBad, centreOf, column, width, bottom + 13)),
    html("figcaption", { class: "faint" }, `${dots}. Filled red dots are wrong. The bound is what rounding can explain.`),
  ];
}
