"use strict";

// For each threshold, from the highest down: how many wrong and right answers reach it.
function sweep(rows, score) {
  const points = [{ level: Infinity, wrong: 0, right: 0 }];
  for (const row of [...rows].sort((a, b) => score(b) - score(a))) {
    if (score(row) !== points.at(-1).level) points.push({ ...points.at(-1), level: score(row) });
    points.at(-1)[row.label ? "wrong" : "right"]++;
  }
  return points;
}

function roc(points) {
  const all = points.at(-1);
  return points.map((point) => [point.right / all.right, point.wrong / all.wrong]);
}

function area(curve) {
  const strip = ([x, y], k) => ((x - curve[k][0]) * (y + curve[k][1])) / 2;
  return curve.slice(1).reduce((sum, point, k) => sum + strip(point, k), 0);
}

function errorsLeft(points) {
  const all = points.at(-1), total = all.wrong + all.right;
  return points.slice(0, -1).map(({ wrong, right }) => [
    (wrong + right) / total,
    (all.wrong - wrong) / (total - wrong - right),
  ]);
}

function reliability(rows) {
  const bins = Array.from({ length: 10 }, () => []);
  for (const row of rows) bins[Math.min(Math.floor(row.score * 10), 9)].push(row);
  const mean = (bin, name) => bin.reduce((sum, row) => sum + row[name], 0) / bin.length;
  return bins.filter((bin) => bin.length).map((bin) => [mean(bin, "score"), mean(bin, "label")]);
}

function shape(name, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const pair of Object.entries(attributes)) node.setAttribute(...pair);
  node.textContent = text;
  return node;
}

// Both axes run from 0 to 1.
function chart(title, across, lines, dots, dotClass = "") {
  const svg = shape("svg", { viewBox: "0 0 320 190", role: "img", "aria-label": title });
  const x = (value) => 36 + 268 * value, y = (value) => 154 - 128 * value;
  const line = (curve, kind) =>
    shape("polyline", { class: kind, points: curve.map(([a, b]) => [x(a), y(b)]).join(" ") });
  svg.append(shape("text", { x: 0, y: 12, class: "title" }, title));
  svg.append(shape("text", { x: x(0.5), y: 185, "text-anchor": "middle" }, across));
  for (const tick of [0, 0.5, 1]) {
    svg.append(
      line([[0, tick], [1, tick]], ""),
      shape("text", { x: 32, y: y(tick) + 4, "text-anchor": "end" }, percent(tick)),
      shape("text", { x: x(tick), y: 169, "text-anchor": "middle" }, percent(tick)),
    );
  }
  for (const [kind, curve] of Object.entries(lines)) svg.append(line(curve, kind));
  for (const [a, b] of dots) svg.append(shape("circle", { cx: x(a), cy: y(b), r: 3.5, class: dotClass }));
  return svg;
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}

// Of rows that have a `score` and a `label`, with some wrong and some right.
function evaluation(rows, threshold) {
  const ours = sweep(rows, (row) => row.score), lengths = sweep(rows, (row) => row.response.length);
  const at = ours.findLastIndex((point) => point.level >= threshold), all = ours.at(-1);
  const [caught, plain, left, bins] = [roc(ours), roc(lengths), errorsLeft(ours), reliability(rows)];
  return {
    text:
      `Of ${rows.length.toLocaleString("en")} labelled answers, ${percent(all.wrong / rows.length)} are wrong. ` +
      `This threshold (red dot) flags ${percent(caught[at][1])} of the wrong ones and ${percent(caught[at][0])} of the right ones. ` +
      `The AUROC is ${area(caught).toFixed(2)}, against ${area(plain).toFixed(2)} for length alone (dashed).`,
    charts: [
      chart("Wrong answers flagged", "Right answers flagged", { baseline: plain, ours: caught }, [caught[at]]),
      chart("Wrong among the rest", "Answers flagged", { baseline: errorsLeft(lengths), ours: left }, left.slice(at, at + 1)),
      chart("Really wrong", "Stated risk, in ten bins", { diagonal: [[0, 0], [1, 1]], ours: bins }, bins, "ours"),
    ],
  };
}
