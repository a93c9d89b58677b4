// The daemon's endpoints. The token travels only in a header.

const STORED = "streamsup-token";
const PATIENCE = 60_000;

export const token = {
  get: () => sessionStorage.getItem(STORED),
  set: (value) => sessionStorage.setItem(STORED, value),
  forget: () => sessionStorage.removeItem(STORED),
};

/** The daemon's own no. Any other error means that it could not be reached. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

let clockError = 0;

/** The Unix time by the daemon's clock, which this machine's may be far from. */
export const now = () => (Date.now() + clockError) / 1000;

async function call(method, path, signal, headers = {}) {
  headers.authorization = `Bearer ${token.get()}`;
  const reply = await fetch(`v1/${path}`, { method, headers, signal });
  if (!reply.ok) throw new Refusal(reply.status, (await reply.json()).error.message);
  const error = Date.parse(reply.headers.get("date")) - Date.now();
  clockError = Math.abs(error) > 5000 ? error : 0;
  return reply;
}

export async function get(path, parameters, signal) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, v]) => v != null));
  const limited = AbortSignal.any([signal, AbortSignal.timeout(PATIENCE)]);
  return (await call("GET", `${path}?${query}`, limited)).json();
}

export const cancel = (id) => call("DELETE", `streams/${id}`, AbortSignal.timeout(PATIENCE));

/** Give `take` each batch of a stream's chunks up to its end, across any broken connections. */
export async function follow(id, take, signal) {
  // Not EventSource, which cannot send a header.
  for (let seq = 0; !signal.aborted; await pause(1000, signal)) {
    try {
      const reply = await call("GET", `streams/${id}/events`, signal, { "last-event-id": seq });
      if (reply.status === 204) return;
      const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let read, partial = ""; !(read = await reader.read()).done; ) {
        const lines = read.value.split("\n");
        lines[0] = partial + lines[0];
        partial = lines.pop();
        const data = lines.filter((line) => line.startsWith("data: "));
        const chunks = data.map((line) => JSON.parse(line.slice(6)));
        if (!chunks.length) continue;
        take(chunks);
        if (chunks.at(-1).type === "end") return;
        seq = chunks.at(-1).seq;
      }
    } catch (error) {
      if (error.status < 500) return;
    }
  }
}

export function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const finish = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", finish);
      resolve();
    };
    const timer = setTimeout(finish, signal.aborted ? 0 : milliseconds);
    signal.addEventListener("abort", finish);
  });
}
