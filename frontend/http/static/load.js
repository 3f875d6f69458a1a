// The charts and tables of the daemon's load, and a button that gives it some bulk work.

import { byId, make, makeShape } from "./dom.js";
import { ask, explain } from "./server.js";

const WINDOW_SECONDS = 60;
const COLOURS = 6;
const BULK_PROMPTS = 16;
const BULK_TOKENS = 128;
let samples = []; // each has a time, and a row for each model and priority
let bulkWork = null; // its AbortController
let models = [];
const colours = new Map();

const keyOf = (row) => JSON.stringify([row.model, row.priority]);

function colourOf(key) {
  if (!colours.has(key)) colours.set(key, `series-${colours.size % COLOURS}`);
  return colours.get(key);
}

export function showLoad(overview) {
  const time = performance.now() / 1000;
  const before = samples.at(-1);
  const rows = new Map(overview.priorities.map((row) => [keyOf(row), row]));
  for (const [key, row] of rows) {
    const earlier = before ? (before.rows.get(key)?.generated_tokens ?? 0) : row.generated_tokens;
    const gained = Math.max(row.generated_tokens - earlier, 0); // a restart resets the count
    row.rate = before ? gained / (time - before.time) : 0;
    colourOf(key);
  }
  samples = [...samples.filter((each) => each.time > time - WINDOW_SECONDS), { time, rows }];
  models = overview.models;
  drawChart(byId("requests"), { running: "", waiting: "dashed" });
  drawChart(byId("tokens"), { rate: "" });
  fillTables(overview);
}

/** Draw a line for each of these fields of each row, in that field's style. */
function drawChart(figure, styles) {
  const [width, left, top, bottom] = [figure.clientWidth, 40, 8, 110];
  const now = samples.at(-1);
  const fields = Object.keys(styles);
  const values = samples.flatMap(({ rows }) => [...rows.values()].flatMap((row) => fields.map((f) => row[f])));
  const highest = roundUp(values.reduce((a, b) => Math.max(a, b), 2));
  const x = (time) => width - ((now.time - time) / WINDOW_SECONDS) * (width - left);
  const y = (value) => bottom - (value / highest) * (bottom - top);

  const chart = makeShape("svg", { role: "img", "aria-label": figure.firstChild.textContent });
  for (const value of [0, highest / 2, highest]) {
    chart.append(
      makeShape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
      makeShape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, value),
    );
  }
  chart.append(
    makeShape("text", { x: left, y: bottom + 16 }, `${WINDOW_SECONDS} s ago`),
    makeShape("text", { x: width, y: bottom + 16, "text-anchor": "end" }, "now"),
  );
  for (const key of [...now.rows.keys()].reverse()) { // the most urgent is drawn on top
    for (const field of fields) {
      const points = samples.map(({ time, rows }) => `${x(time)},${y(rows.get(key)?.[field] ?? 0)}`);
      chart.append(makeShape("polyline", { points: points.join(" "), class: `${colourOf(key)} ${styles[field]}` }));
    }
  }
  figure.replaceChildren(figure.firstChild, chart);
}

/** The least of 2, 4, 6, 10, 20 and so on that is enough. Their halves are whole too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].map((each) => each * power).find((each) => each >= value);
}

function fillTables({ priorities, batches }) {
  const milliseconds = (latency) =>
    latency ? `${Math.round(1000 * latency.p50_seconds)} / ${Math.round(1000 * latency.p99_seconds)}` : "–";
  const withNote = (name, note) => make("span", {}, name, make("p", { className: "problem" }, note ?? ""));
  fill("priorities", priorities, (row) => [
    make(
      "span", {},
      make("span", { className: colourOf(keyOf(row)), ariaHidden: "true" }, "● "),
      models.length > 1 ? `${row.priority}, ${row.model}` : row.priority,
    ),
    row.running, row.waiting, milliseconds(row.first_token), milliseconds(row.inter_token),
  ]);
  fill("models", models, (model) => [
    withNote(model.name, model.problem),
    model.state,
    model.memory_bytes ? `${(model.memory_bytes / 1e9).toFixed(2)} GB` : "–",
    `${Math.round(100 * model.kv_cache_usage)}%`,
  ]);
  fill("batches", batches, (batch) => [
    withNote(batch.id, batch.note ?? batch.first_error),
    batch.status,
    `${batch.completed + batch.failed} / ${batch.total}`,
    batch.failed,
    batch.seconds_left === null ? "–" : `${Math.ceil(batch.seconds_left / 60)} min`,
  ]);
}

function fill(table, items, cellsOf) {
  const rows = items.map((item) => make("tr", {}, ...cellsOf(item).map((cell) => make("td", {}, cell))));
  byId(table).tBodies[0].replaceChildren(...rows);
}

export const stopBulkWork = () => bulkWork?.abort();

/** Keep the chat's model busy at the flex tier. One request has many prompts, since a browser has few connections. */
async function runBulkWork() {
  const model = byId("model").value;
  const context = models.find(({ name }) => name === model)?.max_model_len ?? Infinity;
  const body = {
    model,
    prompt: Array.from({ length: BULK_PROMPTS }, (_, number) => `Story ${number}:`),
    max_tokens: Math.min(BULK_TOKENS, Math.floor(context / 2)),
    ignore_eos: true,
    service_tier: "flex",
  };
  bulkWork = new AbortController();
  byId("bulk").textContent = "Stop bulk work";
  byId("bulk-problem").textContent = "";
  try {
    for (;;) await (await ask("v1/completions", body, bulkWork.signal)).blob();
  } catch (error) {
    if (!bulkWork.signal.aborted) byId("bulk-problem").textContent = explain(error);
  }
  bulkWork = null;
  byId("bulk").textContent = "Start bulk work";
}

byId("bulk").addEventListener("click", () => (bulkWork ? stopBulkWork() : runBulkWork()));
