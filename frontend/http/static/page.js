// Polls the daemon once a second while the page is visible, and asks for a key if it wants one.

import { clearChat, offerChoices } from "./chat.js";
import { byId } from "./dom.js";
import { showLoad, stopBulkWork } from "./load.js";
import { ask, explain, forgetKey, hasKey, setKey } from "./server.js";

const POLL_MS = 1000;
const connection = byId("connection");
const keyForm = byId("key-form");
const main = document.querySelector("main");

function say(text) {
  if (connection.textContent !== text) connection.textContent = text; // or it is announced again
}

function askForKey(problem) {
  forgetKey();
  stopBulkWork();
  main.hidden = byId("forget-key").hidden = true;
  keyForm.hidden = false;
  byId("key-problem").textContent = problem;
  byId("key").focus();
  say("This server needs a key.");
}

async function refresh() {
  const slow = setTimeout(say, 2 * POLL_MS, "Waiting for the server…");
  try {
    const overview = await (await ask("overview")).json();
    const isNew = main.hidden;
    main.hidden = false;
    byId("forget-key").hidden = !hasKey();
    offerChoices(overview);
    showLoad(overview);
    say("Connected");
    if (isNew) byId("question").focus();
  } catch (error) {
    if (error.status === 401) askForKey(hasKey() ? "The server refuses that key." : "");
    else say(`${explain(error)} Trying again…`);
  } finally {
    clearTimeout(slow);
  }
}

async function poll() {
  if (!document.hidden && keyForm.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

keyForm.addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  keyForm.reset();
  if (!/^[ -~]+$/.test(key)) return askForKey("A key has only ASCII characters.");
  setKey(key);
  keyForm.hidden = true;
  refresh();
});

byId("forget-key").addEventListener("click", () => {
  clearChat();
  askForKey("");
});

poll();
