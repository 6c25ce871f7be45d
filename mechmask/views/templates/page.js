let mounted = 0;

// circuitsvis offers no way to update a view, so each drawing gets a new element.
function mount(parent, component, props) {
  const target = document.createElement("div");
  target.id = `circuitsvis-${mounted++}`;
  parent.replaceChildren(target);
  CircuitsVis.render(target.id, component, props);
}

function drawAttention(view, { tokens, layers, heads, opening, weights }) {
  const bytes = new DataView(Uint8Array.from(atob(weights), (c) => c.charCodeAt(0)).buffer);
  const size = (tokens.length * (tokens.length + 1)) / 2;
  const weight = (head, query, key) =>
    key > query ? 0 : bytes.getInt16(2 * (head * size + (query * (query + 1)) / 2 + key), true) / 10000;

  const choice = document.createElement("select");
  choice.setAttribute("aria-label", "Heads to show");
  choice.add(new Option("Heads that attend most to the protected keys", -1));
  layers.forEach((layer, index) => choice.add(new Option(`Layer ${layer}`, index)));
  const holder = document.createElement("div");
  view.append(choice, holder);

  choice.onchange = () => {
    const layer = Number(choice.value);
    const shown = layer < 0 ? opening : Array.from({ length: heads }, (_, head) => layer * heads + head);
    mount(holder, CircuitsVis.AttentionHeads, {
      tokens,
      attention: shown.map((head) => tokens.map((_, query) => tokens.map((_, key) => weight(head, query, key)))),
      attentionHeadNames: shown.map((head) => `L${layers[Math.floor(head / heads)]}H${head % heads}`),
    });
  };
  choice.onchange();
}

// Nothing predicts the first token, so it stands uncoloured before the others.
function drawTokens(view, component, { first, props }) {
  mount(view, component, props);
  view.prepend(Object.assign(document.createElement("span"), { className: "first", textContent: first }));
}

const draw = {
  figure: drawFigure,
  tokens: (view, data) => drawTokens(view, CircuitsVis.TokenLogProbs, data),
  difference: (view, data) => drawTokens(view, CircuitsVis.ColoredTokens, data),
  attention: drawAttention,
};

for (const view of document.querySelectorAll(".view")) {
  const data = JSON.parse(view.firstElementChild.textContent);
  view.replaceChildren();
  draw[view.dataset.kind](view, data);
}

for (const holder of document.querySelectorAll(".scrolls")) {
  const hint = holder.previousElementSibling;
  new ResizeObserver(() => (hint.hidden = holder.scrollWidth <= holder.clientWidth + 1)).observe(holder);
}

// Paper cannot be clicked.
addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details:not([open])");
  folded.forEach((details) => (details.open = true));
  addEventListener("afterprint", () => folded.forEach((details) => (details.open = false)), { once: true });
});

if (window.frameElement) {
  document.body.classList.add("framed");
  const fit = () => (window.frameElement.style.height = `${document.documentElement.offsetHeight + 4}px`);
  new ResizeObserver(fit).observe(document.body);
}
