// Number formats and phrases.

export const NONE = "–";
export const count = (value) => value.toLocaleString("en-US");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const running = (device) => device.active ?? device.held;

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

export const clock = (at) => new Date(at * 1000).toLocaleString();
export const origin = (release) => (release ? `v${release.origin ?? release.version}` : NONE);

export function version(release) {
  if (!release || release.origin === release.version) return origin(release);
  return `v${release.origin ?? "?"} (as ${release.version})`;
}

const WHY = {
  newest: "the newest",
  stable: "stable",
  rollback: "rolled back",
  channel_pin: "channel pinned",
  canary: "canary",
  device_pin: "pinned",
};
export const why = (target) => (target.group ? `pinned by ${target.group}` : WHY[target.why]);

// Each state's label, tone and meaning, the worst first.
export const STATES = {
  rejected: ["Rejected", "bad", "It refuses the release that it should run."],
  needs_upgrade: ["Needs upgrade", "bad", "Its edge-pulse cannot read float8 tensors. Upgrade it, or pin it to an earlier release."],
  offline: ["Offline", "bad", "The broker lost its connection."],
  silent: ["Silent", "bad", "Its reports have stopped."],
  stale: ["Stale", "warn", "It has no recent proof of being up to date."],
  old_keys: ["Old keys", "warn", "It has not followed the last change of keys."],
  behind: ["Behind", "info", "It does not yet run what it should."],
  online: ["Online", "good", "It reports, and runs what it should."],
  unknown: ["Unknown", "idle", "Nobody listens for its reports."],
  stopped: ["Stopped", "idle", "It shut down in good order."],
  never: ["Never seen", "idle", "It is enrolled, and has not reported."],
  elsewhere: ["Other channel", "idle", "It reports only on another channel."],
};

export function statesOf(device) {
  const states = new Set(device.problems);
  if (device.presence !== "online") states.add(device.presence);
  else if (device.is_behind && !states.has("rejected")) states.add("behind");
  return states.size ? [...states] : ["online"];
}
