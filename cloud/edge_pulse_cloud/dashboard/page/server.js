// Asks the server, and says what is still known when it does not answer.

const [TIMEOUT_MS, FORMAT] = [8000, 1];

export class NoAnswer extends Error {}

// Null if the server has no such thing.
export async function get(path, query) {
  let response, body;
  try {
    response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await (response.ok ? response.json() : response.text());
  } catch {
    throw new NoAnswer("Lost the server");
  }
  if (response.status === 404) return null;
  if (response.ok && body?.format === FORMAT) return body;
  if (response.ok) throw new NoAnswer("The server has been upgraded; reload this page");
  const isOwn = response.headers.get("Content-Type")?.startsWith("text/plain"); // and not a proxy's page
  throw new NoAnswer((isOwn && body.trim().slice(0, 200)) || `Lost the server (HTTP ${response.status})`);
}

// The last status, `seconds` later: it has aged, and nobody is known to be online any more.
export function unheard(status, seconds) {
  const broker = { state: "lost", since: status.at, address: status.broker?.address };
  return {
    ...status,
    at: status.at + seconds,
    broker,
    channels: status.channels.map((each) => ({ ...each, broker, online: 0, unknown: each.unknown + each.online })),
    devices: status.devices.map((each) => (each.presence === "online" ? { ...each, presence: "unknown" } : each)),
  };
}
