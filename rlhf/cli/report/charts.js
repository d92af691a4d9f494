// The charts. A curve is { run, metric, steps, values, dash, kind }, and its values are null at a gap.

const MAX_POINTS = 200; // a chart with more steps in view shows stretches of them
const STRETCHES = 70;
const COLOURS = [
  "#2f7fd8", "#e0700f", "#22a06b", "#b063cf", "#dc4a63", "#a08c2c", "#1aa5b6", "#7f8b9c", "#d86fae", "#86a312",
];
const colour = (index) => COLOURS[index % COLOURS.length];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const short = (value) => {
  const rounded = Number(value.toPrecision(4));
  return rounded && Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
};

// Plotly reads tags and links in its labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plot(figure, traces, layout) {
  const area = add(figure, "div", "", "plot");
  // Plotly would take a swipe for a zoom. A tap still reaches it as the mouse's, and shows the values.
  area.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  const shared = {
    margin: { l: 52, r: 8, t: 6, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "rgba(255, 255, 255, 0)",
    plot_bgcolor: "rgba(255, 255, 255, 0)",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    xaxis: { showgrid: false, zeroline: false, tickformat: ",d", dtick: lastStep < 8 ? 1 : undefined },
    yaxis: { zeroline: false, exponentformat: "e", ticksuffix: " ", automargin: true },
  };
  const options = { responsive: true, displayModeBar: false, doubleClick: "autosize", showTips: false };
  Plotly.newPlot(area, traces, { ...shared, ...layout }, options);
  return area;
}

function addFigure(parent, title, note) {
  const figure = add(parent, "figure");
  add(add(figure, "figcaption", title), "span", note, "note");
  return figure;
}

// The curve's points from one step to another, and so many more beyond each end.
function pointsOf({ steps, values }, [from, to], beyond = 0) {
  const [start, stop] = [steps.findLastIndex((step) => step < from) + 1, steps.findLastIndex((step) => step <= to) + 1];
  const offset = Math.max(start - beyond, 0);
  return steps.slice(offset, stop + beyond).map((step, at) => ({ step, value: values[offset + at] }));
}

// What tells a curve from the others in its chart.
const nameOf = (curve) => [runs.length > 1 && curve.run.name, curve.kind].filter(Boolean).join(", ");

function tracesOf(curve, range) {
  const points = pointsOf(curve, range, 1);
  const tint = colour(runs.indexOf(curve.run));
  const name = label(nameOf(curve) || curve.metric);
  const line = (x, y) => {
    const isAlone = (at) => y[at - 1] == null && y[at + 1] == null;
    const size = y.map((_, at) => (y.length <= 30 || isAlone(at) ? 5 : 0));
    const marker = { size, opacity: 1, line: { width: 0 } };
    return { x, y, name, mode: "lines+markers", line: { color: tint, width: 1.6, dash: curve.dash }, marker };
  };
  if (points.length <= MAX_POINTS) return [line(points.map((each) => each.step), points.map((each) => each.value))];

  const stretches = stretchesOf(points);
  const band = {
    type: "bar",
    x: stretches.map((each) => each.middle),
    width: stretches.map((each) => each.width),
    base: stretches.map((each) => each.low),
    y: stretches.map((each) => each.high - each.low),
    marker: { color: tint, opacity: 0.16, line: { width: 0 } },
    hoverinfo: "skip",
  };
  const gap = { middle: null, mean: null };
  const drawn = stretches.flatMap((each) => [...(each.followsGap ? [gap] : []), each]);
  const means = {
    ...line(drawn.map((each) => each.middle), drawn.map((each) => each.mean)),
    customdata: drawn.map((each) => [each.low, each.high]),
    hovertemplate: "mean %{y:.4~g} (%{customdata[0]:.3~g} to %{customdata[1]:.3~g})",
  };
  return [band, means];
}

// About STRETCHES groups of neighbouring values. No line is drawn to one that has a gap in or before it.
function stretchesOf(points) {
  const size = Math.ceil(points.length / STRETCHES);
  const spacing = (points.at(-1).step - points[0].step) / (points.length - 1);
  const stretches = [];
  let followsGap = false;
  for (let start = 0; start < points.length; start += size) {
    const all = points.slice(start, start + size);
    const finite = all.filter((each) => each.value !== null);
    followsGap ||= all.slice(0, all.indexOf(finite.at(-1))).some((each) => each.value === null) || !finite.length;
    if (!finite.length) continue;
    const [values, first, last] = [finite.map((each) => each.value), finite[0].step, finite.at(-1).step];
    const [low, high, mean] = [Math.min(...values), Math.max(...values), sum(values) / values.length];
    stretches.push({ middle: (first + last) / 2, width: last - first + spacing, low, high, mean, followsGap });
    followsGap = all.at(-1).value === null;
  }
  return stretches;
}

// `better` is 1 if a higher value is better, -1 if a lower one is, and 0 if neither.
function inWords(curve, range, better) {
  const points = pointsOf(curve, range);
  const finite = points.filter((each) => each.value !== null);
  if (!finite.length) return "no finite value";
  const extreme = (word, sign) => {
    const { step, value } = finite.reduce((a, b) => (sign * b.value > sign * a.value ? b : a));
    return `${word} ${short(value)} at step ${step}`;
  };
  const extremes = better ? [extreme("best", better)] : [extreme("lowest", -1), extreme("highest", 1)];
  const gaps = points.length - finite.length;
  const words = [`first ${short(finite[0].value)}`, ...extremes, `last ${short(finite.at(-1).value)}`];
  return words.join(", ") + (gaps ? `; no value at ${gaps} of ${points.length} steps` : "");
}

// A chart is drawn anew for the steps in view, so a zoom ends at the values themselves.
function addChart(parent, title, note, curves, better = 0) {
  const figure = addFigure(parent, title, note);
  figure.dataset.names = [title, ...curves.map((curve) => curve.metric)].join(" ").toLowerCase();
  const shapes = runs.flatMap((run, index) =>
    [...new Set(run.changes.map((change) => change.step - 0.5))].filter((x) => x < run.steps).map((x) => ({
      type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: colour(index), width: 1, dash: "dash" },
    })),
  );
  const whole = [-Infinity, Infinity];
  const area = plot(figure, curves.flatMap((curve) => tracesOf(curve, whole)), { barmode: "overlay", shapes });
  const words = add(figure, "div", "", "values");
  const describe = (range) => {
    words.replaceChildren();
    for (const curve of curves) {
      const line = add(words, "div");
      if (runs.length > 1) addSwatch(line, curve.run);
      line.append(`${nameOf(curve) ? `${nameOf(curve)}: ` : ""}${inWords(curve, range, better)}`);
    }
  };
  describe(whole);
  area.on("plotly_relayout", (changed) => {
    if (!Object.keys(changed).some((key) => key.startsWith("xaxis."))) return;
    const { xaxis } = area.layout;
    const range = xaxis.autorange ? whole : [...xaxis.range];
    xaxis.dtick = Math.min(range[1] - range[0], lastStep) < 8 ? 1 : undefined;
    Plotly.react(area, curves.flatMap((curve) => tracesOf(curve, range)), area.layout);
    describe(range);
  });
  return figure;
}

function addSwatch(parent, run) {
  add(parent, "span", "", "swatch").style.backgroundColor = colour(runs.indexOf(run));
}

function addTimes(parent, run, phases) {
  const { x, seconds, steps_per_bar: stepsPerBar } = run.phases;
  const totals = x.map((_, at) => sum(seconds.map(([, y]) => y[at])));
  const shares = seconds.map(([name, y]) => `${name} ${Math.round((100 * sum(y)) / sum(totals))}%`);
  const bars = seconds.map(([name, y], index) => ({
    type: "bar",
    x,
    y,
    name: label(shares[index]),
    meta: label(name),
    customdata: y.map((own, at) => own / totals[at]),
    hovertemplate: "%{meta} %{y:.3~g} s, %{customdata:.0%}<extra></extra>",
    marker: { color: name === "other" ? "#aab3c0" : colour(phases.indexOf(name)), line: { width: 0 } },
  }));
  const note = stepsPerBar > 1 ? `each bar is the mean of ${stepsPerBar} steps` : "";
  const figure = addFigure(parent, runs.length > 1 ? run.name : "", note);
  plot(figure, bars, { barmode: "stack", showlegend: true, legend: { traceorder: "normal" } });
  const [first, fastest, last] = [totals[0], Math.min(...totals), totals.at(-1)].map(short);
  add(figure, "div", `first ${first} s, best ${fastest} s, last ${last} s`, "values");
}
