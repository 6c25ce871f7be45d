// A figure is stored for a wide, white page. It is fitted here to the window, to a dark theme, or to paper.
const NARROWEST_PANEL = 210; // pixels; below this, panels are stacked
const PANEL_GAP = 90; // between stacked panels: the upper one's axis title, and the lower one's heading
const PAPER = { width: 700, height: 960 }; // inside the margins of both A4 and Letter

function stack(layout, suffixes) {
  const frame = layout.margin.t + layout.margin.b;
  const panel = Math.max(170, layout.height - frame - 60);
  const total = suffixes.length * (panel + PANEL_GAP) - PANEL_GAP;
  suffixes.forEach((suffix, index) => {
    const top = 1 - (index * (panel + PANEL_GAP)) / total;
    layout[`xaxis${suffix}`].domain = [0, 1];
    const y = layout[`yaxis${suffix}`];
    Object.assign(y, { domain: [Math.max(0, top - panel / total), top], showticklabels: true });
    y.title ??= layout.yaxis.title;
    Object.assign(layout.annotations[index], { x: 0.5, y: top });
  });
  for (const { colorbar } of [layout.coloraxis, layout.coloraxis2].filter(Boolean)) {
    if (colorbar && !colorbar.len) Object.assign(colorbar, { len: panel / total, y: 1, yanchor: "top" });
  }
  layout.height = total + frame;
}

function fitted(stored, width, onPaper) {
  const { data, layout } = structuredClone(stored);
  const suffixes = Object.keys(layout).flatMap((key) => key.match(/^xaxis(\d*)$/)?.[1] ?? []);
  suffixes.sort((a, b) => a - b);
  const hasPanels = suffixes.length > 1 && layout.annotations?.length >= suffixes.length && layout.margin;
  if (hasPanels && width / suffixes.length < (onPaper ? 0.75 : 1) * NARROWEST_PANEL) stack(layout, suffixes);
  if (width <= PAPER.width) {
    layout.font = { ...layout.font, size: 11 };
    layout.annotations?.forEach((note) => (note.font = { ...note.font, size: 12 }));
    if (layout.margin) Object.assign(layout.margin, { l: 10, r: 10 });
  }
  if (onPaper) layout.height = Math.min(layout.height, PAPER.height);

  const style = getComputedStyle(document.documentElement);
  const [text, paper, rule] = onPaper
    ? ["#1d2329", "white", "#dde2e6"]
    : ["--text", "--paper", "--rule"].map((name) => style.getPropertyValue(name));
  Object.assign(layout, { width, paper_bgcolor: paper, plot_bgcolor: paper, font: { ...layout.font, color: text } });
  layout.hoverlabel = { bgcolor: paper, bordercolor: text, font: { color: text } };
  for (const axis of suffixes.flatMap((suffix) => [layout[`xaxis${suffix}`], layout[`yaxis${suffix}`]])) {
    if (axis) Object.assign(axis, { gridcolor: rule, zerolinecolor: rule });
  }
  data.filter((trace) => trace.type === "bar" && trace.error_y).forEach((trace) => (trace.error_y.color = text));
  return { data, layout, config: { displaylogo: false, showSendToCloud: false } };
}

function drawFigure(view, stored) {
  let drawnWidth = 0;
  let onPaper = false;
  const redraw = () => {
    drawnWidth = view.clientWidth;
    const figure = fitted(stored, onPaper ? PAPER.width : drawnWidth, onPaper);
    view.style.height = `${figure.layout.height}px`;
    Plotly.newPlot(view, figure);
  };
  redraw();
  // In the next frame, since drawing changes the height that is being observed.
  const resized = () => requestAnimationFrame(() => onPaper || view.clientWidth === drawnWidth || redraw());
  new ResizeObserver(resized).observe(view);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  addEventListener("beforeprint", () => ((onPaper = true), redraw()));
  addEventListener("afterprint", () => ((onPaper = false), redraw()));
}
