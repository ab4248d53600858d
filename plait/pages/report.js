const COLOURS = ["blue", "orange", "green", "purple", "red", "teal"];
const LEADING = new Map([
  ["reward", "Reward"],
  ["eval/reward", "Held-out reward"],
  ["completions/mean_length", "Completion length, tokens"],
  ["entropy", "Entropy"],
  ["kl", "KL from the base model"],
  ["grad_norm", "Gradient norm"],
  ["logprob_mismatch", "Mismatched tokens"],
  ["time/step", "Step time, seconds"],
  ["tokens_per_second", "Tokens per second"],
]);

const runs = data.runs.map((run, i) => ({
  ...run, on: true, curves: new Map(run.curves), settings: new Map(run.settings),
  colour: i < COLOURS.length ? `var(--${COLOURS[i]})` : `oklch(0.62 0.15 ${(i * 137) % 360})`,
}));
const shown = () => runs.filter((run) => run.on);
const runName = (run) => html("b", {}, html("span", { class: "dot", style: `background: ${run.colour}` }), run.name);
const change = (values) => (values.length ? values.map(number).join(" → ") : faint("n/a"));
const names = [...new Set(runs.flatMap((run) => [...run.settings.keys()]))].sort();
const differing = names.filter((name) => name !== "out" && new Set(runs.map((run) => run.settings.get(name))).size > 1);

// The model, and the first few settings that set the run apart. A path is cut to its last part.
function identity(run) {
  const short = (name) => run.settings.get(name)?.split("/").at(-1);
  const apart = differing.filter((name) => name !== "model" && run.settings.has(name));
  return [short("model"), apart.slice(0, 3).map((name) => html("code", {}, `${name} ${short(name)}`)), apart.length > 3 && faint(" …")];
}

function overview(run) {
  const { done, reward, held_out, compared, mismatched, seconds, damaged } = run.summary, planned = run.settings.get("steps");
  const toggle = (event) => { run.on = event.target.checked; drawCurves(); samples.draw(); };
  return [
    html("label", {}, runs.length > 1 && html("input", { type: "checkbox", checked: true, onchange: toggle }), runName(run)),
    identity(run),
    [number(done), planned > done && faint(` of ${number(Number(planned))}`), damaged > 0 && html("div", { class: "bad" }, `unreadable lines: ${damaged}`)],
    change(reward),
    change(held_out),
    compared ? [html("b", { class: mismatched ? "bad" : "good" }, number(mismatched)), faint(` of ${number(compared)} tokens`)] : faint("n/a"),
    seconds == null ? faint("n/a") : `${number(seconds)} s`,
  ];
}

function drawCurves() {
  const keys = new Set(shown().flatMap((run) => [...run.curves.keys()]));
  const draw = (key) => chart(
    LEADING.get(key) ?? key, key,
    shown().filter((run) => run.curves.has(key)).map((run) => ({ colour: run.colour, points: run.curves.get(key) })),
    key.startsWith("eval/") ? 0 : Number(smoothing.value), samples.pick);
  fill(leading, keys.size ? [...LEADING.keys()].filter((key) => keys.has(key)).map(draw) : faint("No steps to show."));
  fill(others, fold.open && [...keys].filter((key) => !LEADING.has(key)).sort().map(draw));
}

function settings() {
  const row = (name) => [
    differing.includes(name) ? html("b", {}, name) : faint(name), ...runs.map((run) => run.settings.get(name) ?? faint("not set")),
  ];
  return html("details", { id: "settings" }, html("summary", {}, "Settings"),
    html("div", { class: "card" }, table(["", ...runs.map(runName)], [...new Set([...differing, ...names])].map(row))));
}

const samples = browser(runs, shown);
const smoothing = html("input", {
  type: "range", min: 0, max: 0.98, step: 0.02, value: runs.some((run) => run.summary.done > 100) ? 0.8 : 0, oninput: drawCurves,
});
const leading = html("div", { class: "charts" }), others = html("div", { class: "charts" });
const fold = html("details", { ontoggle: drawCurves }, html("summary", {}, "All other metrics"), others);
document.body.append(
  heading("plait report", runs.length > 3 ? `${runs.length} runs` : runs.map((run) => run.name).join(", ")),
  html("div", { id: "runs", class: "card" },
    table(["run", "settings", "steps", "reward", "held-out reward", "mismatch", "median step"], runs.map(overview))),
  html("section", { id: "curves" },
    html("div", { class: "bar" }, html("h2", {}, "Curves"), html("label", { class: "faint" }, "Smoothing", smoothing)), leading, fold),
  settings(),
  samples.section,
);
drawCurves();
samples.draw();
