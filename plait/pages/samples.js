// The sample browser: a column of groups for each run.
const PAGE = 8;
const FILTERS = {
  "All groups": () => true,
  "Rewards vary": (group) => group.completions.some((each) => each.advantage),
  "Cut off": (group) => group.completions.some((each) => each.cut),
  "Unscored": (group) => group.completions.some((each) => each.reward == null),
};

function groupCard(group, follow) {
  const rows = group.completions.toSorted((a, b) => (b.advantage ?? 0) - (a.advantage ?? 0)).map((each) => [
    each.reward == null ? faint("none") : number(each.reward),
    html("span", { class: each.advantage > 0 ? "good" : each.advantage < 0 ? "bad" : "faint" },
      each.advantage > 0 && "+", number(each.advantage)),
    faint(each.tokens, each.cut && ", cut off"),
    [html("pre", { class: "text" }, each.text), each.extra && faint(each.extra)],
  ]);
  return html("article", { class: "card group" },
    html("header", {}, html("span", {}, `step ${group.step}`), html("span", {}, `row ${group.row}`),
      html("button", { onclick: () => follow(group.row) }, "This row at every step")),
    html("pre", { class: "prompt" }, group.prompt ?? faint(`A prompt of ${group.prompt_tokens} tokens. No tokenizer was at hand.`)),
    table(["reward", "advantage", "tokens", "completion"], rows));
}

// `shown()` gives the runs that are switched on.
function browser(runs, shown) {
  const steps = [...new Set(runs.flatMap((run) => run.groups.map((group) => group.step)))].sort((a, b) => a - b);
  const control = (tag, label, attributes, ...children) => html(tag, { "aria-label": label, ...attributes }, children);
  const slider = control("input", "Step", { type: "range", min: 0, max: steps.length - 1, value: steps.length - 1, oninput: draw });
  const search = control("input", "Search", { type: "search", placeholder: "Search all steps", oninput: draw });
  const filter = control("select", "Filter", { oninput: draw }, Object.keys(FILTERS).map((name) => html("option", {}, name)));
  const where = html("span"), columns = html("div", { class: "columns" });

  function wanted(run) {
    const query = search.value.toLowerCase(), row = query.match(/^row:(\d+)$/);
    if (row) return (group) => group.row === Number(row[1]);
    if (query) return (group) => [group.prompt, ...group.completions.map((each) => each.text)].some((text) => text?.toLowerCase().includes(query));
    const step = run.groups.length && nearest(run.groups, (group) => group.step, steps[slider.value]).step;
    return (group) => group.step === step;
  }
  function follow(row) {
    search.value = `row:${row}`;
    draw();
    section.scrollIntoView();
  }
  function column(run) {
    const found = run.groups.filter(wanted(run)).filter(FILTERS[filter.value]), rest = [...found];
    const more = html("button", { class: "more", onclick: extend }, "Show more");
    const kept = run.groups.length < run.group_count ? `${number(run.groups.length)} of ` : "";
    const element = html("div", {},
      html("div", {}, runs.length > 1 && [runName(run), " "], faint(`${found.length} found among ${kept}${number(run.group_count)} groups`)), more);
    function extend() {
      more.before(...rest.splice(0, PAGE).map((group) => groupCard(group, follow)));
      more.hidden = !rest.length;
    }
    extend();
    return element;
  }
  function draw() {
    slider.disabled = Boolean(search.value);
    fill(where, search.value ? "All steps" : `Step ${steps[slider.value]}`);
    fill(columns, shown().map(column));
  }
  function pick(step) {
    if (!steps.length) return;
    search.value = "";
    slider.value = steps.indexOf(nearest(steps, (each) => each, step));
    draw();
    section.scrollIntoView();
  }

  const controls = steps.length ? [html("label", {}, where, slider), filter, search] : faint("None yet.");
  const section = html("section", { id: "samples" }, html("div", { class: "bar" }, html("h2", {}, "Samples"), controls), steps.length > 0 && columns);
  return { section, draw, pick };
}
