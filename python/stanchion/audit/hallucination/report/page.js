
// Users' text reaches the page as text nodes alone.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const PAGE = 40, UNFOLDED = 6, STORE = `stanchion-labels-${data.key}`;
const marks = remembered(); // by row: whether the reader found it wrong, or null for no label
let shownCount = PAGE;

const rows = data.rows.map((row, index) => {
  const values = Object.fromEntries(data.fields.map((name, k) => [name, row.values?.[k]]));
  const label = index + 1 in marks ? marks[index + 1] : row.wrong ?? null;
  return { ...row, ...values, number: index + 1, score: values.p_wrong ?? values.risk ?? -1, label };
});
const ranked = [...rows].sort((a, b) => b.score - a.score);
const threshold = () => byId("threshold").valueAsNumber;
const isFlagged = (row) => !row.error && row.score >= threshold();
const labelled = () => rows.filter((row) => row.label !== null);
const FILTERS = {
  all: () => true,
  flagged: isFlagged,
  passed: (row) => !row.error && !isFlagged(row),
  unlabelled: (row) => !row.error && row.label === null,
  mistaken: (row) => row.label !== null && row.label !== isFlagged(row),
  failed: (row) => row.error,
};

function remembered() {
  try {
    return JSON.parse(localStorage.getItem(STORE)) ?? {};
  } catch {
    return {};
  }
}

function remember() {
  try {
    localStorage.setItem(STORE, JSON.stringify(marks));
  } catch {
    onbeforeunload = (event) => event.preventDefault(); // the browser keeps nothing, so it asks
  }
}

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

// Places count characters as Python does, so `letters` has one entry for each.
function markedText(letters, start, end, spans) {
  const part = (from, to) => letters.slice(from, to).join(""), nodes = [];
  for (const [from, to] of spans.filter(([a, b]) => a < end && b > start)) {
    nodes.push(part(start, from), element("mark", "", part(Math.max(from, start), (start = Math.min(to, end)))));
  }
  return [...nodes, part(start, end)];
}

function sentenceLines(row) {
  const letters = Array.from(row.response);
  if (!row.sentences?.length) return [element("div", "text", row.response)];
  let place = row.sentences[0][0];
  place = letters.slice(0, place).join("").includes("</think>") ? place : 0;
  return row.sentences.map(([start, end, risk, source, evidence], k) => {
    const before = letters.slice(place, start).join("").trimStart(); // such as the mark of a list
    const after = k + 1 < row.sentences.length ? "" : letters.slice(end).join("").trimEnd();
    const words = element("span", risk >= threshold() ? "doubtful" : "", ...markedText(letters, start, end, row.spans));
    const text = element("div", "text", before, words, after);
    const quote = source ? `${source === "context" ? "Context" : "A sample"}: ${evidence}` : "No evidence bears on it.";
    [place, text.dir] = [end, "auto"];
    return element("div", "sentence", text, element("div", "evidence", element("b", "", risk.toFixed(2)), risk || source ? quote : "It states nothing."));
  });
}

// In a long answer, runs of sound sentences are folded, so that the doubtful ones show at once.
function folded(lines, row) {
  if (lines.length <= UNFOLDED || byId("search").value) return lines;
  const worst = row.sentences.reduce((most, sentence) => Math.max(most, sentence[2]), 0), runs = [[]];
  lines.forEach((line, k) => {
    if (row.sentences[k][2] === worst || line.querySelector(".doubtful, mark")) runs.push([line], []);
    else runs.at(-1).push(line);
  });
  const fold = (run) => element("details", "", element("summary", "note", `${run.length} sentences below the threshold`), ...run);
  return runs.flatMap((run) => (run.length > 2 ? fold(run) : run));
}

function labelButtons(row) {
  const buttons = [false, true].map((isWrong) => {
    const button = element("button", "", isWrong ? "Wrong" : "Right");
    button.value = isWrong ? "wrong" : "right";
    button.onclick = () => {
      marks[row.number] = row.label = row.label === isWrong ? null : isWrong;
      remember();
      press();
      showTotals();
    };
    return button;
  });
  const press = () => buttons.forEach((button, k) => (button.ariaPressed = row.label === Boolean(k)));
  press();
  return element("div", "labels", ...buttons);
}

function card(row) {
  const notes = [
    `Row ${row.number}`,
    row.id,
    isFlagged(row) && "flagged",
    row.kind !== "answer" && row.kind,
    row.english === false && "not English, so no confident verdict",
    row.p_wrong != null && `calibrated, from a risk of ${row.risk.toFixed(2)}`,
    row.error && `not scored: ${row.error}`,
  ];
  const title = Object.assign(element("h2", "", row.question), { dir: "auto" });
  const about = element("div", "about", title, element("div", "note", notes.filter(Boolean).join(" · ")));
  const top = element("div", "top", element("div", "risk", row.error ? "?" : row.score.toFixed(2)), about);
  if (!row.error) top.append(labelButtons(row));
  return element("article", row.error ? "failed" : isFlagged(row) ? "flagged" : "", top, ...folded(sentenceLines(row), row));
}

function matches(row, words) {
  const evidence = () => (row.sentences ?? []).map((sentence) => sentence[4] ?? "");
  row.searched ??= [row.id, row.question, row.response, ...evidence()].join("\n").toLowerCase();
  return words.every((word) => row.searched.includes(word));
}

function showAnswers() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = ranked.filter(FILTERS[byId("filter").value]).filter((row) => !words.length || matches(row, words));
  byId("answers").replaceChildren(...found.slice(0, shownCount).map(card));
  byId("count").textContent = `Showing ${Math.min(shownCount, found.length)} of ${found.length.toLocaleString("en")}.`;
  byId("more").hidden = found.length <= shownCount;
}

function showTotals() {
  const count = (test) => rows.filter(test).length.toLocaleString("en"), known = labelled();
  const failed = rows.some(FILTERS.failed) ? `, ${count(FILTERS.failed)} not scored` : "";
  byId("summary").textContent =
    `${data.name}: ${count(FILTERS.all)} answers, ${count(isFlagged)} flagged${failed}, ${known.length.toLocaleString("en")} labelled.`;
  byId("level").textContent = threshold().toFixed(2);
  byId("download").disabled = !known.length;
  byId("evaluation").hidden = new Set(known.map((row) => row.label)).size < 2;
  if (!byId("evaluation").hidden) {
    const { text, charts } = evaluation(known, threshold());
    byId("quality").textContent = text;
    byId("curves").replaceChildren(...charts);
  }
}

// A spreadsheet would run text that begins like a formula.
function cell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${(/^\s*[=+\-@]/.test(value) ? "'" : "") + value.replaceAll('"', '""')}"`;
}

function download() {
  const header = ["row", "id", "question", "response", "correct", ...data.fields, "usable_samples", "detector"];
  const lines = labelled().map((row) => [
    row.number, row.id, row.question, row.response, !row.label, ...row.values, row.samples, data.settings[row.settings],
  ]);
  const table = [header, ...lines].map((line) => `${line.map(cell).join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob(["\ufeff", ...table], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "labels.csv" }).click();
}

byId("search").oninput = byId("filter").onchange = () => {
  shownCount = PAGE;
  showAnswers();
};
byId("threshold").oninput = () => {
  showTotals();
  showAnswers();
};
byId("more").onclick = () => {
  shownCount += PAGE;
  showAnswers();
};
byId("download").onclick = download;
showTotals();
showAnswers();
