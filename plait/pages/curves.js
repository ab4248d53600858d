// Line charts. A point is [step, mean, lowest, highest]: in a long run, one stands for several steps.
const WIDTH = 320, HEIGHT = 160, LEFT = 44, RIGHT = 12, TOP = 8, BOTTOM = 20;

function number(value) {
  if (value == null) return "n/a";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

// Round numbers that enclose the range.
function ticks(low, high, least = 0) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = high ? [low - Math.abs(low) / 2, high + Math.abs(high) / 2] : [0, 1];
  const rough = (high - low) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => power * factor >= rough * 0.999));
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, i) => Number(((first + i) * gap).toPrecision(12)));
}

function tickLabel(value) {
  if (value && Math.abs(value) < 1e-3) return value.toExponential();
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 5 });
}

// An exponential moving average, without the bias towards 0 at its start.
function smooth(points, weight) {
  let sum = 0, total = 0;
  return points.map(([step, value]) => [step, (sum = sum * weight + value) / (total = total * weight + 1)]);
}

const nearest = (items, key, target) =>
  items.reduce((best, item) => (Math.abs(key(item) - target) < Math.abs(key(best) - target) ? item : best));

// `series` holds a colour and points for each run. `pick` gets the step that was clicked.
function chart(title, key, series, smoothing, pick) {
  const all = series.flatMap(({ points }) => points), last = Math.max(...series.map(({ points }) => points.at(-1)[0]), 1);
  const ys = ticks(all.reduce((y, p) => Math.min(y, p[2]), Infinity), all.reduce((y, p) => Math.max(y, p[3]), -Infinity));
  const x = (step) => LEFT + (step / last) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - ((value - ys[0]) / (ys.at(-1) - ys[0])) * (HEIGHT - TOP - BOTTOM);
  const path = (points, column) => points.map((p) => `${x(p[0]).toFixed(1)},${y(p[column]).toFixed(1)}`).join(" ");
  const cursor = svg("line", { class: "cursor", y1: TOP, y2: HEIGHT - BOTTOM }), readout = html("div", { class: "readout" });

  function read(step) {
    build(cursor, { x1: x(step ?? 0), x2: x(step ?? 0), visibility: step == null ? "hidden" : "visible" }, []);
    const values = series.map(({ colour, points }) => {
      const [at, mean, lowest, highest] = nearest(points, (p) => p[0], step ?? last);
      const range = lowest < highest && ` (${number(lowest)} to ${number(highest)})`;
      return html("span", {}, html("b", { style: `color: ${colour}` }, number(mean)), faint(step != null && range, ` at ${at}`));
    });
    fill(readout, values);
  }
  function stepAt(event) {
    const box = event.currentTarget.getBoundingClientRect(), place = ((event.clientX - box.left) / box.width) * WIDTH;
    return nearest(all, (p) => x(p[0]), place)[0];
  }

  const lines = series.map(({ colour, points }) => [
    svg("polygon", {
      points: `${path(points, 2)} ${path(points.toReversed(), 3)}`, opacity: 0.18, style: `fill: ${colour}; stroke: ${colour}`,
    }),
    svg("polyline", { points: path(smooth(points, smoothing), 1), style: `stroke: ${colour}` }),
    points.length < 12 && points.map((p) => svg("circle", { cx: x(p[0]), cy: y(p[1]), r: 2.8, style: `fill: ${colour}` })),
  ]);
  const plot = svg("svg", {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title,
      onpointermove: (event) => read(stepAt(event)), onpointerleave: () => read(null), onclick: (event) => pick(stepAt(event)),
    },
    ys.map((value) => [
      svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: y(value) + 3, "text-anchor": "end" }, tickLabel(value)),
    ]),
    ticks(0, last, 1).filter((step) => step <= last).map((step) =>
      svg("text", { x: x(step), y: HEIGHT - 5, "text-anchor": "middle" }, tickLabel(step))),
    lines, cursor);
  read(null);
  return html("figure", { class: "card chart", "data-key": key }, html("h3", { title: key }, title), readout, plot);
}
