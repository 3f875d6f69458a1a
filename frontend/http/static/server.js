// Talks to the daemon. Paths are relative, so the page works behind a proxy's prefix too.

const KEY = "camshaft-api-key"; // in this tab's storage, which goes when the tab is closed

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** GET a path, or POST a body to it. An error's status becomes a Refusal. */
export async function ask(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {},
    signal,
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy may send a page
  throw new Refusal(reply?.error?.message ?? `Status ${response.status}.`, response.status);
}

/** Yield the JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

export const explain = (error) =>
  error instanceof Refusal ? error.message : "The connection to the server has failed.";
