const KINDS = { kernel: "plait's op or kernel", collective: "collective", region: "has a graph inside", changed: "new in this stage" };
const MOST_INPUTS = 3;  // with the same readers, above which they share one box

const drawn = (f) => f.stages.filter((stage) => stage.nodes);
const final = (f) => drawn(f).findLast((stage) => !stage.apart);
// `page` is a stage, "Summary" or "Inductor's code". `graph` and `part` are names, which outlive a change of page.
const state = { f: data.functions[0], page: final(data.functions[0]), view: "Graph", graph: null, part: null };

function choice(label, current, change, attributes = {}) {
  const onclick = () => { Object.assign(state, change); draw(); };
  return html("button", { "aria-current": String(current), onclick, ...attributes }, label);
}

function listing(text, isDiff) {
  const kind = (line) => (isDiff && { "+": "added", "-": "removed", "@": "faint" }[line[0]]) || (/^\s*#/.test(line) && "faint");
  const lines = text.trimEnd().split("\n").map((line) => html("div", { class: kind(line) }, line || " "));
  return html("div", { class: "card" }, html("pre", { class: "listing" }, lines));
}

// A stage's graphs, outermost first.
function graphs(nodes, name = "whole", label = name) {
  const inner = (node) => graphs(node.body, `${name}/${node.name}`, node.name + (node.count > 1 ? ` ×${node.count}` : ""));
  return [{ name, label, nodes }, ...nodes.filter((node) => node.body).flatMap(inner)];
}

function boxesOf(nodes) {
  const readers = nodes.map(() => []), crowds = new Map(), boxes = [];
  nodes.forEach((node, i) => node.reads.forEach((source) => readers[source].push(i)));
  const crowd = (i) => String(readers[i]);
  nodes.forEach((node, i) => node.op === "given" && crowds.set(crowd(i), [...(crowds.get(crowd(i)) ?? []), i]));
  nodes.forEach((node, i) => {
    const members = node.op === "given" ? crowds.get(crowd(i)) : [];
    if (members.length > MOST_INPUTS) {
      const name = `${members.reduce((sum, j) => sum + nodes[j].count, 0)} inputs`;
      const facts = members.map((j) => [nodes[j].name, nodes[j].type]);
      boxes[i] = boxes[members[0]] ?? { node: { ...node, name, type: "", count: 1, facts }, reads: [] };
    } else {
      boxes[i] = { node, reads: [...new Set(node.reads.map((source) => boxes[source]))] };
    }
  });
  const shorten = (text) => (text.length > 40 ? `${text.slice(0, 39)}…` : text);
  return [...new Set(boxes.filter((box, i) => nodes[i].op !== "given" || readers[i].length))].map((box) => {
    const { kind, name, op, count, type } = box.node;
    const title = shorten(kind === "value" ? name : op.replace(/^(aten|plait_kernels)\.(\w+).*/, "$2")) + (count > 1 ? ` ×${count}` : "");
    const detail = shorten(type.replaceAll("bfloat", "bf").replaceAll("float", "f").replaceAll("n_", ""));
    return Object.assign(box, { title, detail, width: Math.max(title.length * 6.7, detail.length * 6.1) + 16 });
  });
}

function details(node, open) {
  const entry = (name, ...value) => [html("dt", {}, name), html("dd", {}, value)];
  return [
    html("h2", {}, node.kind === "value" ? node.name : node.op),
    html("dl", {},
      node.type && entry("type", html("pre", {}, node.type)),
      node.facts.map(([name, value]) => entry(name, value)),
      node.place && entry(node.place, html("pre", { class: "source" }, node.code)),
      node.arguments && entry("call", html("pre", {}, node.op === "return" ? node.arguments : `${node.name} = ${node.op}(${node.arguments})`))),
    node.body && html("button", { onclick: open }, "Open its graph"),
  ];
}

function drawing(graph, earlier) {
  const boxes = boxesOf(graph.nodes), { edges, width, height } = layout(boxes), about = html("div");
  const known = earlier && new Set(earlier.map((node) => `${node.name} ${node.op}`));
  const paths = edges.map((stops) => svg("path", { class: "edge", d: edgePath(stops) }));
  const opener = (box) => () => { if (box.node.body) { state.graph = `${graph.name}/${box.node.name}`; draw(); } };

  function choose(box) {
    boxes.forEach((each, i) => shapes[i].classList.toggle("chosen", each === box));
    edges.forEach((stops, i) => paths[i].classList.toggle("chosen", stops[0] === box || stops.at(-1) === box));
    fill(about, details(box.node, opener(box)));
  }
  const shapes = boxes.map((box) => svg("g", {
      class: `node ${box.node.kind}`, transform: `translate(${box.x},${box.y})`, tabindex: 0,
      onclick: () => choose(box), onfocus: () => choose(box), ondblclick: opener(box),
    },
    svg("rect", { x: -box.width / 2, width: box.width, height: BOX_HEIGHT, rx: 6 }),
    svg("text", { class: "op", y: box.detail ? 14 : 21 }, box.title),
    svg("text", { y: 27 }, box.detail),
    known && box.node.kind !== "value" && !known.has(`${box.node.name} ${box.node.op}`) && svg("circle", { cx: box.width / 2 - 1, cy: 1, r: 4.5 })));
  fill(about, faint("Click a node for its type, kernel, cost and source line."));

  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6, markerUnits: "userSpaceOnUse", orient: 90 },
    svg("path", { d: "M0,0 L6,3 L0,6 z" }));
  // It shrinks to fit, as long as it stays legible.
  const size = `width: 100%; max-width: ${width}px; min-width: ${0.8 * width}px`;
  return html("div", { class: "split" },
    html("div", { class: "card canvas" }, svg("svg", { viewBox: `0 0 ${width} ${height}`, style: size }, arrow, paths, shapes)),
    html("aside", { class: "card" }, about, html("div", { class: "legend faint" }, Object.entries(KINDS).map(([kind, text]) => html("span", { class: kind }, text)))));
}

function stagePage(stage) {
  const views = ["Graph", "Text", ...(stage.diff ? ["Diff"] : [])], view = views.includes(state.view) ? state.view : "Graph";
  const bar = (...more) => html("div", { class: "bar" }, html("div", { class: "tabs" }, views.map((name) => choice(name, name === view, { view: name }))), more);
  if (view !== "Graph") return [bar(), listing(view === "Diff" ? stage.diff : stage.text, view === "Diff")];

  // At first, the graph with the most to see: in a model, its layer.
  const all = graphs(stage.nodes), interest = ({ nodes }) => nodes.filter((node) => node.kind === "kernel").length + nodes.length / 1e4;
  const graph = all.find(({ name }) => name === state.graph) ?? all.reduce((a, b) => (interest(b) > interest(a) ? b : a));
  const before = stage.diff && drawn(state.f)[drawn(state.f).indexOf(stage) - 1];
  const earlier = before && (graphs(before.nodes).find(({ name }) => name === graph.name)?.nodes ?? []);
  const tabs = all.length > 1 && all.map((each) => choice(each.label, each === graph, { graph: each.name }, { title: each.name }));
  return [bar(html("div", { class: "tabs" }, tabs)), drawing(graph, earlier)];
}

function codePage(code) {
  if (typeof code === "string") return html("div", { class: "card" }, code);
  const [part, text] = code.find(([name]) => name === state.part) ?? code[0];
  const onchange = (event) => { state.part = event.target.value; draw(); };
  const parts = html("select", { "aria-label": "Part", onchange }, code.map(([name]) => html("option", { selected: name === part }, name)));
  return [html("div", { class: "bar" }, parts), listing(text)];
}

function draw() {
  const { f, page } = state, link = (label, to, attributes) => choice(label, to === page, { page: to }, attributes);
  const stageLink = (stage) => link(stage.name, stage, !stage.nodes && { disabled: true, title: "It changed nothing." });
  const cards = () => f.tables.map(([headings, rows]) => html("div", { class: "card" }, table(headings, rows)));
  fill(caption, f.caption);
  fill(nav,
    data.functions.length > 1 && html("div", { class: "tabs" }, data.functions.map((each) => choice(each.name, each === f, { f: each, page: page.name ? final(each) : page }))),
    link("Summary", "Summary"),
    html("h3", {}, "Stages"), f.stages.filter((stage) => !stage.apart).map(stageLink),
    html("h3", {}, "After the last stage"), f.stages.filter((stage) => stage.apart).map(stageLink), link("Inductor's code", "Inductor's code"));
  fill(main, page.name ? stagePage(page) : page === "Summary" ? html("div", { class: "sheet" }, cards()) : codePage(f.code));
  const canvas = main.querySelector(".canvas");
  canvas?.scrollTo((canvas.scrollWidth - canvas.clientWidth) / 2, 0);
}

const caption = faint(), nav = html("nav"), main = html("main");
document.body.append(html("header", {}, heading("plait graph", data.title), caption), nav, main);
draw();
