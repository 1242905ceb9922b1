// The view lives in the address and nowhere else, so that reload, Back and a link all restore it.

function currentView() {
  const text = location.hash.slice(1);
  // Earlier releases linked to a result by its bare name.
  return new URLSearchParams(text && !text.includes("=") ? `case=${text}` : text);
}

// An empty value removes its key.
function addressWith(changes) {
  const view = currentView();
  for (const [key, value] of Object.entries(changes)) {
    if (value === "") view.delete(key);
    else view.set(key, value);
  }
  return `#${view}`;
}

const opening = (name) => ({ case: name, quantity: "", step: "" });

function go(changes, { replace = false } = {}) {
  const address = addressWith(changes);
  if (address !== `#${currentView()}`) history[replace ? "replaceState" : "pushState"](null, "", address);
  return show();
}

// A real link, for a new tab or the clipboard. A plain click stays here, and then calls `after`.
function linkTo(changes, attributes, children, after = () => {}) {
  async function click(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    await go(changes);
    after();
  }
  return html("a", { href: addressWith(changes), click, ...attributes }, children);
}
