// Lays a graph out in rows, from top to bottom. A box has a `width`, and `reads` earlier boxes; it gets `x` and `y`.
const BOX_HEIGHT = 34, ROW_HEIGHT = 56, GAP = 12, MARGIN = 16;

function layout(boxes) {
  // Each box stands right above the first that reads it, which keeps a weight beside its use. Light boxes give way,
  // so that the longest chain runs straight.
  for (const box of boxes) Object.assign(box, { row: 0, above: [], below: [], weight: 1 + Math.max(0, ...box.reads.map((source) => source.weight)) });
  for (const box of boxes) box.weight = Math.min(box.weight, 5) ** 2;
  for (const box of boxes.toReversed()) for (const source of box.reads) source.row = Math.max(source.row, box.row + 1);
  const rows = Array.from({ length: Math.max(...boxes.map((box) => box.row)) + 1 }, () => []);

  // An edge that passes a row has a place in it. Edges from one box share theirs.
  const link = (upper, lower) => { upper.below.push(lower); lower.above.push(upper); };
  const lanes = new Map(boxes.map((box) => [box, [box]])), edges = [];
  for (const box of boxes) {
    for (const source of box.reads) {
      const lane = lanes.get(source);
      while (lane.at(-1).row > box.row + 1) {
        lane.push({ row: lane.at(-1).row - 1, width: 0, weight: 4, above: [], below: [] });
        link(lane.at(-2), lane.at(-1));
      }
      const path = lane.slice(0, source.row - box.row);
      link(path.at(-1), box);
      edges.push([...path, box]);
    }
  }

  // A walk up from the results gives the first order. Then each row follows its neighbours, in turn.
  const seen = new Set(), todo = boxes.filter((box) => !box.row).reverse();
  while (todo.length) {
    const item = todo.pop();
    if (seen.has(item)) continue;
    seen.add(item);
    rows[item.row].push(item);
    todo.push(...item.above.toReversed());
  }
  for (const row of rows) settle(row, () => 0);
  const total = (items, of) => items.reduce((sum, item) => sum + item.weight * of(item), 0);
  const middle = (item, others) => (others.length ? total(others, (other) => other.x) / total(others, () => 1) : item.x);
  for (let sweep = 0; sweep < 60; sweep++) {
    const up = sweep % 2 === 0;
    const wish = (item) => middle(item, sweep >= 9 ? [...item.above, ...item.below] : up ? item.below : item.above);
    for (const row of up ? rows : rows.toReversed()) {
      if (sweep < 16) row.sort((a, b) => wish(a) - wish(b));
      settle(row, (item) => wish(item) * (item.weight > 4 ? 0.97 : 1));
    }
  }

  const all = rows.flat(), left = all.reduce((least, item) => Math.min(least, item.x - item.width / 2), Infinity);
  for (const item of all) Object.assign(item, { x: item.x - left + MARGIN, y: MARGIN + (rows.length - 1 - item.row) * ROW_HEIGHT });
  const width = all.reduce((most, item) => Math.max(most, item.x + item.width / 2), 0) + MARGIN;
  return { edges, width, height: 2 * MARGIN + (rows.length - 1) * ROW_HEIGHT + BOX_HEIGHT };
}

// Put a row's items as near to their wishes as their order and widths allow, by pooling neighbours that collide.
function settle(row, wish) {
  const pools = [];
  let offset = 0;
  for (const item of row) {
    item.offset = offset + item.width / 2;
    offset += item.width + GAP;
    let pool = { items: [item], sum: item.weight * (wish(item) - item.offset), weight: item.weight };
    while (pools.length && pools.at(-1).sum / pools.at(-1).weight > pool.sum / pool.weight) {
      const before = pools.pop();
      pool = { items: [...before.items, ...pool.items], sum: before.sum + pool.sum, weight: before.weight + pool.weight };
    }
    pools.push(pool);
  }
  for (const { items, sum, weight } of pools) for (const item of items) item.x = sum / weight + item.offset;
}

function edgePath(stops) {
  return stops.slice(1).reduce((path, to, i) => {
    const from = stops[i], bend = (from.y + BOX_HEIGHT + to.y) / 2;
    const x = to.x + Math.max(-to.width / 3, Math.min(to.width / 3, (from.x - to.x) / 4));
    return `${path} C${from.x},${bend} ${x},${bend - 4} ${x},${to.y}${to.width ? "" : ` v${BOX_HEIGHT}`}`;
  }, `M${stops[0].x},${stops[0].y + BOX_HEIGHT}`);
}
