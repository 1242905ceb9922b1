// A result's measured errors: the choice of quantity and step, the plot, and the table of tensors.

const worstOf = (measures) => measures.reduce((a, b) => (worstFirst(b, a) < 0 ? b : a));

// A yes or no is stored as an error of 1 where it must be exact.
const hasNoSize = (measure, faults) =>
  measure.error === 1 && measure.bound === 0 && faults.some((fault) => fault.quantity === measure.quantity && !fault.has_size);

// The worst first. A result of two runs holds a tensor twice, and its worse one counts.
function tensorsAt(measures, quantity, step) {
  const own = measures.filter((measure) => measure.quantity === quantity && measure.step === step);
  return [...groupBy(own, (measure) => measure.tensor).values()].map(worstOf).sort(worstFirst);
}

// It may break after a dot, and is never cut.
const breakable = (name) => name.split(/(?<=\.)/).map((part) => [part, html("wbr")]);

function tensorTable(tensors, faults) {
  const rows = tensors.map((measure) => {
    const { tensor, error, bound, lane, size, wrong } = measure;
    const ratio = lane === "bounded" ? `${figure(size)}×` : lane === "zero" ? "0×" : "–";
    const cells = [hasNoSize(measure, faults) ? "differs" : figure(error), bound === 0 ? "exact" : figure(bound), ratio];
    const name = html("th", { scope: "row" }, breakable(tensor));
    return html("tr", { class: wrong && "wrong" }, name, cells.map((text) => html("td", {}, text)));
  });
  const heads = ["Tensor", "Error", "Bound", "Ratio"].map((text) => html("th", { scope: "col" }, text));
  return html("table", { id: "tensors" }, html("thead", {}, html("tr", {}, heads)), html("tbody", {}, rows));
}

function choice(name, values, chosen, wrong, pick) {
  const options = values.map((value) => html("option", { value }, `${value}${wrong.has(value) ? " (wrong)" : ""}`));
  const select = html("select", { id: name, change: () => pick(select.value) }, options);
  select.value = chosen;
  return html("label", {}, `${capitalised(name)} `, select);
}

const PLOT_FRAME = 26; // its padding and border
const plotWidth = () => byId("measures").clientWidth - PLOT_FRAME;

function showTensors(node, { measures, faults }, view) {
  const byQuantity = groupBy(measures, (measure) => measure.quantity);
  const bad = measures.filter((measure) => measure.wrong);
  const likely = [view.get("quantity"), ...faults.map((fault) => fault.quantity), bad[0]?.quantity, "gradient", measures[0].quantity];
  const quantity = likely.find((name) => byQuantity.has(name));
  const own = byQuantity.get(quantity);
  const steps = distinct(own.map((measure) => measure.step)).sort((a, b) => a - b);
  const badSteps = new Set(own.filter((measure) => measure.wrong).map((measure) => measure.step));
  const firstBad = steps.find((step) => badSteps.has(step));
  const named = faults.find((fault) => fault.quantity === quantity)?.step;
  const chosen = [parseInt(view.get("step")), named, firstBad, worstOf(own).step].find((step) => steps.includes(step));
  const pick = (step) => go({ quantity, step }, { replace: true });

  const tensors = tensorsAt(own, quantity, chosen);
  const wrong = tensors.filter((measure) => measure.wrong).length;
  const focused = node.contains(document.activeElement) && document.activeElement.id;
  fill(
    node,
    {},
    html("h3", {}, "Errors by step and tensor"),
    html(
      "p",
      { class: "choices" },
      choice("quantity", [...byQuantity.keys()], quantity, new Set(bad.map((measure) => measure.quantity)), (name) =>
        go({ quantity: name, step: "" }, { replace: true }),
      ),
      choice("step", steps, chosen, badSteps, pick),
    ),
    html("figure", { id: "plot" }, plot(own, { steps, chosen, firstBad, width: plotWidth(), pick })),
    html("p", {}, html("b", {}, `Step ${chosen}: `), wrong ? `${counted(wrong, "tensor")} wrong` : "no tensor is wrong"),
    tensorTable(tensors, faults),
  );
  if (focused) byId(focused).focus({ preventScroll: true });
}
