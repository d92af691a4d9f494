// Draws the page from its data. Text from a run is only ever set as a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const COLOURS = [
  "#1f6fc5", "#d9660a", "#1b8a5a", "#a34ac2", "#c7364f", "#7a6a1f", "#1a98a8", "#5b6675", "#d86fae", "#86a312",
];
const colour = (index) => COLOURS[index % COLOURS.length];

// A title, the metrics of the training steps, and one of validation.
const HEADLINES = [
  ["Reward", ["reward/mean"], "val/reward"],
  ["Loss", ["sft/loss", "rm/loss", "dpo/loss"], "val/loss"],
  ["Accuracy", ["rm/accuracy", "dpo/accuracy"], "val/accuracy"],
  ["KL from the reference", ["actor/ref_kl"]],
  ["KL from the teacher", ["actor/teacher_kl"], "val/teacher_kl"],
  ["Entropy", ["actor/entropy"]],
  ["Response length", ["response/mean_tokens"]],
  ["Turns", ["agent/turns"]],
  ["Sampler's gap", ["rollout/logprob_gap"]],
  ["Gradient norm", ["actor/grad_norm"]],
];

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

// Plotly reads tags and links in its labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plot(parent, title, note, traces, layout = {}) {
  const figure = add(parent, "figure");
  add(add(figure, "figcaption", title), "span", note, "note");
  const steps = Math.max(...runs.map((run) => run.steps));
  const shared = {
    margin: { l: 52, r: 8, t: 6, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11 },
    showlegend: false,
    hovermode: "x unified",
    xaxis: { showgrid: false, zeroline: false, dtick: steps < 8 ? 1 : undefined },
    yaxis: { zeroline: false, exponentformat: "e", ticksuffix: " " },
  };
  const options = { responsive: true, displayModeBar: false };
  Plotly.newPlot(add(figure, "div", "", "plot"), traces, { ...shared, ...layout }, options);
}

function lines(metrics, dash = "solid") {
  return runs.flatMap((run, index) =>
    metrics.filter((metric) => Object.hasOwn(run.curves, metric)).map((metric) => ({
      ...run.curves[metric],
      name: label(runs.length > 1 ? `${run.name} ${metric}` : metric),
      mode: dash === "solid" && run.curves[metric].x.length > 1 ? "lines" : "lines+markers",
      line: { color: colour(index), width: 1.6, dash },
      hoverlabel: { namelength: -1 },
    })),
  );
}

function showRun(run, index) {
  const name = add(byId("runs"), "span", run.name);
  name.style.color = colour(index);
  add(name, "small", `${run.steps.toLocaleString("en")} steps`);
  for (const { step, text } of run.warnings) {
    add(byId("warnings"), "p", `${runs.length > 1 ? `${run.name}, step` : "Step"} ${step}: ${text}`, "warning");
  }
}

function showTimes() {
  const phases = [...new Set(runs.flatMap((run) => run.phases.seconds.map(([name]) => name)))];
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  byId("time").hidden = !phases.length;
  for (const run of runs.filter((each) => each.phases.x.length)) {
    const total = sum(run.phases.seconds.map(([, y]) => sum(y)));
    const bars = run.phases.seconds.map(([name, y]) => ({
      type: "bar",
      x: run.phases.x,
      y,
      name: `${label(name)} ${Math.round((100 * sum(y)) / total)}%`,
      marker: { color: name === "other" ? "#c5ccd6" : colour(phases.indexOf(name)) },
      hoverlabel: { namelength: -1 },
    }));
    const legend = { traceorder: "normal" };
    plot(byId("time"), runs.length > 1 ? run.name : "", "", bars, { barmode: "stack", showlegend: true, legend });
  }
}

function showSamples({ best, worst, logged, unscored }) {
  const tokens = [...best, ...worst].flatMap((sample) => sample.tokens);
  const scale = tokens.reduce((most, [, advantage]) => Math.max(most, Math.abs(advantage)), 0);
  byId("legend").textContent =
    `of ${logged} logged${unscored ? `, ${unscored} of them without a reward` : ""}` +
    (scale ? `. Blue tokens have a positive advantage and orange ones a negative, up to ±${scale}` : "");
  for (const [id, samples] of Object.entries({ best, worst })) {
    byId(id).replaceChildren();
    for (const sample of samples) {
      const card = add(byId(id), "div", "", "sample");
      add(card, "b", `reward ${Number(sample.reward.toPrecision(4))}`);
      add(card, "span", sample.truncated ? " truncated" : "", "note");
      for (const [role, text] of sample.messages ?? []) {
        const message = add(card, "div", "", "message");
        add(message, "b", `${role}: `);
        add(message, "span", text);
      }
      if (sample.messages) add(card, "div", "Its tokens, with the trained ones underlined:", "note");
      add(card, "div", sample.prompt, "prompt");
      const response = add(card, "div", "", "response");
      for (const [text, advantage] of sample.tokens) {
        const token = add(response, "span", text);
        if (advantage === null) continue;
        if (sample.messages) token.className = "trained";
        const strength = scale && (0.55 * Math.abs(advantage)) / scale;
        token.style.backgroundColor = `rgb(${advantage > 0 ? "40 130 240" : "245 120 20"} / ${strength})`;
        token.title = `advantage ${advantage}`;
      }
    }
  }
}

function offerSamples() {
  const choices = runs.flatMap((run) => run.samples.map((samples) => ({ run, samples })));
  const select = byId("step");
  byId("samples").hidden = !choices.length;
  for (const { run, samples } of choices) {
    add(select, "option", `${runs.length > 1 ? `${run.name}, ` : ""}step ${samples.step}`);
  }
  select.addEventListener("change", () => showSamples(choices[select.selectedIndex].samples));
  select.selectedIndex = choices.findLastIndex(({ run }) => run === choices[0].run);
  if (choices.length) showSamples(choices[select.selectedIndex].samples);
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

function showAllMetrics() {
  const metrics = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort();
  for (const metric of metrics) plot(byId("more").lastElementChild, metric, "", lines([metric]));
}

document.title = `${runs.map((run) => run.name).join(", ")}: rlhf report`;
runs.forEach(showRun);
for (const [title, metrics, validation] of HEADLINES) {
  const [trained, validated] = [lines(metrics), lines([validation], "dot")];
  const note = validated.length ? "dotted: validation" : "";
  if (trained.length || validated.length) plot(byId("curves"), title, note, [...trained, ...validated]);
}
if (!byId("curves").children.length) add(byId("curves"), "p", "No step has finished yet.", "note");
showTimes();
offerSamples();
showSettings();
byId("more").addEventListener("toggle", showAllMetrics, { once: true });
