// The cards of a step's samples.

const PROMPT_END = { characters: 300, lines: 3 }; // what a card shows of a prompt before it is unfolded
const KINDS = {
  best: ["Best"],
  worst: ["Worst"],
  code: ["Your code failed", "It failed twice on each. Those that show a reward are trained on with it."],
  outage: ["Something outside failed", "A server or a judge did not answer. These samples are left out of the loss."],
  unscored: ["Without a reward", "These samples are left out of the loss."],
};
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function addFolded(parent, summary) {
  const details = add(parent, "details");
  add(details, "summary", summary, "note");
  return details;
}

// What the model answers is the prompt's end, so that is shown.
function addPrompt(card, prompt) {
  const lines = prompt.trimEnd().split("\n").slice(-PROMPT_END.lines).join("\n");
  const end = [...lines].slice(-PROMPT_END.characters).join("");
  const start = prompt.slice(0, prompt.trimEnd().length - end.length);
  if (start) add(addFolded(card, "… the start of the prompt"), "div", start, "prompt");
  add(card, "div", prompt.slice(start.length), "prompt");
}

function addMessages(parent, lines) {
  for (const [role, text] of lines) {
    const message = add(parent, "div", "", role === null ? "note" : role === "assistant" ? "message own" : "message");
    if (role !== null) add(message, "b", `${role}: `);
    add(message, "span", text);
  }
}

function addConversation(card, { opening, turns }) {
  const [prompt, earlier] = [add(card, "div", "", "opening"), opening.slice(0, -1)];
  if (earlier.length) addMessages(addFolded(prompt, `… ${counted(earlier.length, "earlier message")} of the prompt`), earlier);
  addMessages(prompt, opening.slice(-1));
  if (turns.length) addMessages(add(card, "div", "", "turns"), turns);
}

function addImages(card, images, jpegs) {
  const row = add(card, "div", "", "images");
  for (const { hash, width, height } of images) {
    const figure = add(row, "figure");
    const name = `image ${String(hash).slice(0, 8)}`;
    if (Object.hasOwn(jpegs, hash)) Object.assign(add(figure, "img"), { src: `data:image/jpeg;base64,${jpegs[hash]}`, alt: name });
    add(figure, "div", `${name}, ${width} × ${height}`, "note");
  }
}

function addCard(parent, sample, scale, jpegs) {
  const card = add(parent, "div", "", "sample");
  add(card, "b", sample.reward === null ? "no reward" : `reward ${short(sample.reward)}`);
  add(card, "span", sample.truncated ? " truncated" : "", "note");
  if (sample.error) add(card, "div", sample.error, "error");
  if (sample.images) addImages(card, sample.images, jpegs);
  if (sample.turns) {
    addConversation(card, sample);
    if (sample.tokens.length) add(card, "div", "Its tokens, with the trained ones underlined:", "note");
  }
  addPrompt(card, sample.prompt);
  const response = add(card, "div", "", "response");
  for (const [text, advantage] of sample.tokens) {
    const token = add(response, "span", text);
    if (advantage === null) continue;
    token.title = `advantage ${advantage}`;
    token.classList.toggle("trained", Boolean(sample.turns));
    token.classList.toggle("not-finite", typeof advantage !== "number");
    if (typeof advantage !== "number") continue;
    const strength = scale && (0.55 * Math.abs(advantage)) / scale;
    token.style.backgroundColor = `rgb(${advantage > 0 ? "40 130 240" : "245 120 20"} / ${strength})`;
  }
}

// `cards` has the samples to show of each kind, and `failed` how many there were of each kind of failure.
function showSamples({ cards, failed, logged, jpegs }) {
  const advantages = Object.values(cards).flat().flatMap((sample) => sample.tokens.map(([, advantage]) => advantage));
  const scale = advantages.filter(Number.isFinite).reduce((most, each) => Math.max(most, Math.abs(each)), 0);
  const failures = sum(Object.values(failed));
  byId("legend").textContent = [
    `${logged} logged${failures ? `, of which ${failures} failed or have no reward` : ""}.`,
    scale ? `Blue tokens have a positive advantage and orange ones a negative, up to ±${scale}.` : "",
    advantages.some((each) => typeof each === "string") ? "A wavy line marks an advantage that is not finite." : "",
  ].join(" ");
  for (const id of ["ranked", "failed"]) byId(id).replaceChildren();
  for (const [kind, samples] of Object.entries(cards)) {
    const [title, meaning] = Object.hasOwn(KINDS, kind) ? KINDS[kind] : [kind];
    const column = add(byId(failed[kind] ? "failed" : "ranked"), "div");
    column.dataset.kind = kind;
    add(column, "h3", failed[kind] ? `${title}: ${counted(failed[kind], "sample")}` : title);
    add(column, "div", meaning, "note");
    for (const sample of samples) addCard(column, sample, scale, jpegs);
  }
}

// The choice is kept in the history's entry, so that it comes back with the page.
function offerSamples() {
  const choices = runs.flatMap((run) => run.samples.map((samples) => ({ run, samples })));
  const select = byId("step");
  byId("samples").hidden = !choices.length;
  if (!choices.length) return;
  for (const { run, samples } of choices) {
    add(select, "option", `${runs.length > 1 ? `${run.name}, ` : ""}step ${samples.step}`);
  }
  const chosen = [...select.options].findIndex((option) => option.value === history.state?.step);
  select.selectedIndex = chosen >= 0 ? chosen : choices.findLastIndex(({ run }) => run === choices[0].run);
  const show = () => showSamples(choices[select.selectedIndex].samples);
  select.addEventListener("change", () => {
    history.replaceState({ step: select.value }, "");
    show();
  });
  show();
}
