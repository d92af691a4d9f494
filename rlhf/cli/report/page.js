// Draws the page from its data. Text from a run is only ever set as a text node.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const lastStep = Math.max(...runs.map((run) => run.steps));

// A title, the metrics of the training steps, one of validation, and the sign of a change for the better.
const HEADLINES = [
  ["Reward", ["reward/mean"], "val/reward", 1],
  ["Loss", ["sft/loss", "rm/loss", "dpo/loss"], "val/loss", -1],
  ["Accuracy", ["rm/accuracy", "dpo/accuracy"], "val/accuracy", 1],
  ["KL from the reference", ["actor/ref_kl"]],
  ["KL from the teacher", ["actor/teacher_kl"], "val/teacher_kl", -1],
  ["Entropy", ["actor/entropy"]],
  ["Response length", ["response/mean_tokens"]],
  ["Turns", ["agent/turns"]],
  ["Sampler's gap", ["rollout/logprob_gap"]],
  ["Gradient norm", ["actor/grad_norm"]],
];

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function curvesOf(metrics, more = {}) {
  return runs.flatMap((run) =>
    run.tables.flatMap(({ steps, values }) =>
      metrics
        .filter((metric) => Object.hasOwn(values, metric))
        .map((metric) => ({ run, metric, steps, values: values[metric], ...more })),
    ),
  );
}

function showRun(run) {
  const name = add(byId("runs"), "span");
  addSwatch(name, run);
  name.append(run.name);
  add(name, "small", counted(run.steps, "step"));
  const at = (step) => `${runs.length > 1 ? `${run.name}, step` : "Step"} ${step}`;
  for (const { step, text } of run.warnings) add(byId("warnings"), "p", `${at(step)}: ${text}`, "warning");
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value)).replace(/(sha256:\w{8})\w+/, "$1");
  for (const { step, key, file, before, after } of run.changes) {
    const what = file ? `${file} of ${key} was edited` : `${key} changed from ${shown(before)} to ${shown(after)}`;
    add(byId("warnings"), "p", `${at(step)}: ${what}`, "change");
  }
}

function showScores() {
  const [heads, ...rows] = JSON.parse(byId("ranking").textContent);
  const head = add(byId("scores"), "tr");
  for (const title of heads) add(head, "th", title);
  for (const [name, ...cells] of rows) {
    const row = add(byId("scores"), "tr");
    const first = add(row, "td");
    addSwatch(first, runs.find((run) => run.name === name));
    first.append(name);
    for (const cell of cells) add(row, "td", cell);
  }
}

function showHeadlines() {
  for (const [title, metrics, validation, better] of HEADLINES) {
    const validated = curvesOf([validation], { dash: "dot", kind: "validation" });
    const curves = [...curvesOf(metrics), ...validated];
    if (curves.length) addChart(byId("curves"), title, validated.length ? "dotted: validation" : "", curves, better);
  }
  const outages = curvesOf(["reward/outages"], { dash: "dot", kind: "outages" });
  const failures = curvesOf(["reward/failed"]).map((curve) => {
    const outside = outages.find((each) => each.run === curve.run);
    if (!outside) return curve;
    const values = curve.values.map((count, at) => count && count - outside.values[at]);
    return { ...curve, values, metric: "reward/failed less outages", kind: "your code" };
  });
  if ([...failures, ...outages].some((curve) => curve.values.some(Boolean))) {
    addChart(byId("curves"), "Failed samples", outages.length ? "dotted: outages" : "", [...failures, ...outages]);
  }
  if (!byId("curves").children.length) add(byId("curves"), "p", "No step has finished yet.", "note");
}

function showTimes() {
  const phases = [...new Set(runs.flatMap((run) => run.phases.seconds.map(([name]) => name)))];
  byId("time").hidden = !phases.length;
  for (const run of runs.filter((each) => each.phases.x.length)) addTimes(byId("time"), run, phases);
}

function showSettings() {
  const head = add(byId("settings"), "tr");
  for (const name of ["", ...runs.map((run) => run.name)]) add(head, "th", name);
  const rows = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].map((key) => {
    const values = runs.map((run) => run.settings[key] ?? "");
    return { cells: [key, ...values], differs: new Set(values).size > 1 };
  });
  for (const { cells, differs } of rows.sort((a, b) => b.differs - a.differs)) {
    const row = add(byId("settings"), "tr", "", differs ? "differs" : "");
    for (const cell of cells) add(row, "td", cell);
  }
}

// These charts are many, so they are drawn only once they are asked for.
function showAllMetrics() {
  const grid = byId("more").lastElementChild;
  if (grid.children.length) return;
  const metrics = new Set(runs.flatMap((run) => run.tables.flatMap(({ values }) => Object.keys(values))));
  for (const metric of [...metrics].sort()) addChart(grid, metric, "", curvesOf([metric]));
  if (byId("from").value || byId("to").value) zoom();
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  byId("more").open ||= words.length > 0;
  if (words.length) showAllMetrics();
  for (const figure of document.querySelectorAll(".grid figure")) {
    figure.hidden = !words.every((word) => figure.dataset.names.includes(word));
  }
  for (const id of ["scores", "warnings", "time", "samples"]) byId(id).style.display = words.length ? "none" : "";
}

function zoom() {
  const [from, to] = [byId("from").value, byId("to").value];
  const range = [Number(from) - 0.4, Number(to || lastStep) + 0.4];
  const view = (from || to) && range[0] < range[1] ? { "xaxis.range": range } : { "xaxis.autorange": true };
  for (const area of document.querySelectorAll(".grid .plot")) {
    Plotly.relayout(area, { ...structuredClone(view), "yaxis.autorange": true });
  }
}

document.title = `${runs.map((run) => run.name).join(", ")}: rlhf report`;
runs.forEach(showRun);
if (runs.length > 1) showScores();
showHeadlines();
showTimes();
offerSamples();
showSettings();
byId("more").addEventListener("toggle", showAllMetrics);
byId("filter").addEventListener("input", filter);
for (const id of ["from", "to"]) byId(id).addEventListener("change", zoom);
