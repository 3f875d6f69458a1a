// The chat. It uses the Responses API, which always sets thoughts apart, and stores nothing.

import { byId, make } from "./dom.js";
import { Refusal, ask, events, explain } from "./server.js";

const REDRAW_MS = 50; // laying the text out for each token would freeze the page on a fast model
const messages = byId("messages");
const question = byId("question");
let history = [];
let attached = []; // images for the next message, as data URLs
let answering = null; // the AbortController of the answer in progress
let choices = [];

/** Fill the lists of models and tiers. */
export function offerChoices(overview) {
  choices = overview.choices.filter((each) => each.task === "generate");
  setOptions(byId("model"), choices.map(({ name }) => [name, name]));
  const tiers = Object.entries(overview.tiers).sort((a, b) => a[1] - b[1]);
  const labelled = tiers.map(([name, priority]) => [name, `${name} (${priority})`]);
  setOptions(byId("tier"), [["auto", "auto"], ...labelled]);
  updateControls();
}

export function clearChat() {
  answering?.abort();
  history = [];
  setAttached([]);
  messages.replaceChildren();
}

function setOptions(select, pairs) {
  if (select.dataset.pairs === JSON.stringify(pairs)) return; // an open list would close
  select.dataset.pairs = JSON.stringify(pairs);
  const chosen = select.value;
  const options = pairs.map(([value, text]) => new Option(text, value, false, value === chosen));
  select.replaceChildren(...options);
}

function updateControls() {
  const model = choices.find(({ name }) => name === byId("model").value);
  byId("attach").hidden = !model?.takes_images;
  byId("stop").hidden = !answering;
  byId("send").disabled = !model || Boolean(answering);
  question.disabled = !model;
  question.dataset.usual ??= question.placeholder;
  question.placeholder = model ? question.dataset.usual : "No model here generates text.";
}

function setAttached(urls) {
  attached = urls;
  const removers = urls.map((src, index) => {
    const onclick = () => setAttached(attached.toSpliced(index, 1));
    const image = make("img", { src, alt: `Remove image ${index + 1}` });
    return make("button", { type: "button", title: "Remove", onclick }, image);
  });
  byId("attached").replaceChildren(...removers);
}

async function attach(files) {
  const read = (file) =>
    new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  try {
    const urls = await Promise.all([...files].map(read));
    setAttached([...attached, ...urls]);
  } catch (error) {
    messages.append(make("p", { className: "problem", role: "alert" }, error.message));
  }
}

/** One answer on the page. */
class Answer {
  thought = make("div", { className: "text thought" });
  thoughts = make("details", { open: true, hidden: true }, make("summary", {}, "Thoughts"), this.thought);
  text = make("div", { className: "text answer" });
  note = make("p", { className: "speed" }, "Waiting…");
  element = make("div", { ariaBusy: "true" }, this.thoughts, this.text, this.note);

  unshown = { text: "", thought: "" };
  timer = null;

  /** Take an event, and return whether it was the last. */
  take(event) {
    if (event.type === "response.failed") throw new Refusal(event.response.error.message);
    if (event.type === "error") throw new Refusal(event.message);
    if (event.type === "response.output_text.delta") this.unshown.text += event.delta;
    if (event.type === "response.reasoning_text.delta") this.unshown.thought += event.delta;
    this.timer ??= setTimeout(() => this.show(), REDRAW_MS);
    const isLast = ["response.completed", "response.incomplete"].includes(event.type);
    if (isLast) this.show(describeSpeed(event.response));
    return isLast;
  }

  show(note) {
    clearTimeout(this.timer);
    this.timer = null;
    const isAtEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
    const { text, thought } = this.unshown;
    this.unshown = { text: "", thought: "" };
    this.text.append(text);
    this.thought.append(thought);
    this.thoughts.hidden &&= !thought;
    if (note || text || thought) this.note.textContent = note ?? "";
    if (isAtEnd) messages.scrollTop = messages.scrollHeight;
  }

  fail(problem) {
    this.show();
    this.note.replaceWith(make("p", { className: "problem", role: "alert" }, problem));
  }
}

function describeSpeed({ metrics, usage, status }) {
  const seconds = metrics.total_seconds - metrics.first_token_seconds;
  return [
    `first token in ${Math.round(1000 * metrics.first_token_seconds)} ms`,
    usage.output_tokens > 1 && seconds > 0 && `${((usage.output_tokens - 1) / seconds).toFixed(1)} tok/s`,
    `${usage.output_tokens} tokens`,
    `priority ${metrics.priority}`,
    status === "incomplete" && "cut short by the limit on tokens",
  ].filter(Boolean).join(" · ");
}

async function stream(input, answer, signal) {
  const body = { model: byId("model").value, service_tier: byId("tier").value, input };
  const response = await ask("v1/responses", { ...body, stream: true, store: false }, signal);
  let hasEnded = false;
  for await (const event of events(response)) hasEnded ||= answer.take(event);
  if (!hasEnded) throw new Error("The stream has broken off.");
}

async function send() {
  const text = question.value.trim();
  const images = attached;
  if (byId("send").disabled || !(text || images.length)) return;
  question.value = "";
  setAttached([]);
  const shown = images.map((src) => make("img", { src, alt: "Your image" }));
  const answer = new Answer();
  const said = make("div", { className: "text" }, text);
  messages.append(make("div", { className: "user" }, ...shown, said), answer.element);
  messages.scrollTop = messages.scrollHeight;

  const parts = images.map((image_url) => ({ type: "input_image", image_url }));
  const turn = { role: "user", content: [...parts, { type: "input_text", text }] };
  const earlier = history; // "New chat" replaces it, so that this turn is lost with it
  answering = new AbortController();
  updateControls();
  try {
    await stream([...earlier, turn], answer, answering.signal);
  } catch (error) {
    if (answering.signal.aborted) {
      answer.show("Stopped.");
    } else {
      answer.fail(explain(error));
      question.value ||= text; // to be sent again, or changed
      setAttached([...images, ...attached]);
      return;
    }
  } finally {
    answering = null;
    answer.element.ariaBusy = "false";
    if (["stop", "send"].includes(document.activeElement.id)) question.focus();
    updateControls();
  }
  earlier.push(turn, { role: "assistant", content: answer.text.textContent });
}

byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
question.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
});
question.addEventListener("paste", (event) => {
  if (!byId("attach").hidden) attach(event.clipboardData.files);
});
document.addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
byId("stop").addEventListener("click", () => answering?.abort());
byId("clear").addEventListener("click", clearChat);
byId("model").addEventListener("change", updateControls);
byId("attach").addEventListener("click", () => byId("images").click());
byId("images").addEventListener("change", async ({ target }) => {
  await attach(target.files);
  target.value = "";
});
