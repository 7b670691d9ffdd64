// Number formats and phrases.

export const NONE = "–";
export const count = new Intl.NumberFormat("en-US").format;
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function number(value) {
  if (value == null) return NONE;
  if (Math.abs(value) >= 1e7) return value.toExponential(1);
  return Math.abs(value) >= 100 ? count(Math.round(value)) : String(Number(value.toPrecision(3)));
}

export function size(bytes) {
  const units = [["TB", 1e12], ["GB", 1e9], ["MB", 1e6], ["kB", 1e3]];
  const unit = units.find(([, scale]) => bytes >= scale);
  return unit ? `${(bytes / unit[1]).toFixed(1)} ${unit[0]}` : `${bytes} B`;
}

export function age(seconds) {
  const unit = [["d", 86400], ["h", 3600], ["min", 60]].find(([, scale]) => seconds >= 2 * scale);
  const [name, scale] = unit ?? ["s", 1];
  return `${Math.floor(Math.max(seconds, 0) / scale)} ${name}`;
}

export const ago = (seconds) => (seconds < 20 ? "just now" : `${age(seconds)} ago`);

const CLOCK = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
export const clock = (at) => CLOCK.format(at * 1000);

// A release goes by the version under which it was published, whichever it travels under.
export const origin = (release) => (release ? `v${release.origin ?? "?"}` : NONE);
export const step = (source) => (source?.step == null ? null : `step\u00a0${count(source.step)}`);

export const publication = (status, release) => status.releases.find((each) => each.version === release?.origin);

export const changed = ({ action, from_version: from, to_version: to }) =>
  action === "pin" ? `Pinned to v${to}` : `Rolled back${from ? ` from v${from}` : ""} to v${to}`;

const WHY = {
  newest: "the newest",
  stable: "stable",
  rollback: "rolled back",
  channel_pin: "channel pinned",
  canary: "canary",
  device_pin: "pinned",
};
export const why = (target) => (target.group ? `pinned with ${target.group}` : WHY[target.why]);

const LINKS = {
  connected: ["Live", "good"],
  connecting: ["Connecting", "warn"],
  stalled: ["Stalled", "bad"],
  lost: ["Not live", "bad"],
};
const REFUSALS = { login: "Login refused", certificate: "Certificate refused", access: "Access denied" };

// The label and tone of a channel's link to the broker.
export function linkState(broker) {
  if (!broker) return ["Not served", "warn"];
  if (broker.state === "unreachable") return [REFUSALS[broker.cause] ?? "Broker unreachable", "bad"];
  return LINKS[broker.state] ?? ["Link unknown", "idle"];
}

export const ROLLOUT_STATES = {
  running: ["Running", "canary"],
  paused: ["Paused", "warn"],
  promoted: ["Promoted", "good"],
  rolled_back: ["Rolled back", "bad"],
  aborted: ["Aborted", "idle"],
};

// Each state's label, tone and meaning, the worst first.
export const STATES = {
  duplicate: ["Duplicate identity", "bad", "Two agents report under this name. Revoke it, and enroll each robot under its own."],
  rejected: ["Rejected", "bad", "It refuses the release that it should run."],
  needs_upgrade: ["Needs upgrade", "bad", "Its edge-pulse cannot read float8 tensors. Upgrade it, or pin it to an earlier release."],
  offline: ["Offline", "bad", "The broker lost its connection."],
  silent: ["Silent", "bad", "Its reports have stopped."],
  stale: ["Stale", "warn", "It has no recent proof of being up to date."],
  old_keys: ["Old keys", "warn", "It has not followed the last change of keys."],
  behind: ["Behind", "info", "It does not yet run what it should."],
  online: ["Online", "good", "It reports, and runs what it should."],
  unknown: ["Unknown", "idle", "It has not been heard since listening last stopped. The rest is from its last report."],
  stopped: ["Stopped", "idle", "It shut down in good order."],
  never: ["Never seen", "idle", "It is enrolled, and has not reported."],
  elsewhere: ["Other channel", "idle", "It reports on another channel."],
};

export function statesOf(device) {
  const states = new Set(device.problems);
  if (device.presence !== "online") states.add(device.presence);
  else if (device.is_behind && !states.has("rejected")) states.add("behind");
  return states.size ? [...states] : ["online"];
}
