// Talking to the server. A refusal becomes a `Refusal`, which the page shows unless the caller handles it.

export class Refusal extends Error {}

// The tab's name is stored only while no page is up, so a reload keeps it and a duplicate of the tab does not.
const TAB = sessionStorage.tab ?? crypto.randomUUID();
addEventListener("pageshow", () => sessionStorage.removeItem("tab"));
addEventListener("pagehide", () => (sessionStorage.tab = TAB));
sessionStorage.removeItem("tab");
const GONE = "The server does not answer. Start 'ctprep serve' again, and open the address that it prints.";

export const casePath = (name, rest = "") => `api/cases/${encodeURIComponent(name)}${rest}`;

export async function request(path, query = {}, options = {}) {
  const search = new URLSearchParams({ tab: TAB });
  for (const [key, values] of Object.entries(query)) for (const value of [values].flat()) search.append(key, value);
  const answer = await fetch(`${path}?${search}`, options).catch(() => Promise.reject(new Refusal(GONE)));
  if (answer.ok) return answer;
  const { error } = await answer.json().catch(() => ({}));
  throw Object.assign(new Refusal(error ?? `The server failed (${answer.status}). Its terminal has the details.`), { status: answer.status });
}

export const send = (path, body = {}) =>
  request(path, {}, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
export const get = async (path, query) => (await request(path, query)).json();
export const post = async (path, body) => (await send(path, body)).json();
export const bytes = async (path) => (await request(path)).arrayBuffer();

export async function array(path, query) {
  const answer = await request(path, query);
  const Type = { int16: Int16Array, uint16: Uint16Array, float32: Float32Array }[answer.headers.get("dtype")];
  return new Type(await answer.arrayBuffer());
}

/** Wrap `work` so that calls never overlap: those that come while it runs make it run once more. */
export function latest(work) {
  let running = null, isWanted = false;
  return () => {
    isWanted = true;
    return (running ??= (async () => {
      try {
        await null; // calls in one turn count as one
        while (isWanted) {
          isWanted = false;
          await work();
        }
      } finally {
        running = null;
      }
    })());
  };
}
