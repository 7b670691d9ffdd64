// The header, the tiles and the rollout.

import { div, html, meter, render, span } from "./dom.js";
import { NONE, STATES, age, count, number, origin, plural, size, why } from "./words.js";

const ROLLOUT_STATES = {
  running: ["Running", "canary"],
  paused: ["Paused", "warn"],
  promoted: ["Promoted", "good"],
  rolled_back: ["Rolled back", "bad"],
  aborted: ["Aborted", "idle"],
};

export function renderOverview(status) {
  const fact = (name, value) => span("fact", `${name} `, html("b", {}, value));
  render(
    "about",
    fact("channel", status.channel),
    fact("fleet", status.fleet),
    fact("trust epoch", String(status.epoch)),
    status.other_channels.length > 0 && fact("other channels", status.other_channels.join(", ")),
    !status.is_served && span("pill warn", "Nobody is serving"),
    status.is_disk_full && span("pill bad", "The disk is full: no release or report is stored"),
  );
  render("tiles", [releaseTile, onlineTile, targetTile, attentionTile, bytesTile].map((t) => t(status)));
  render("rollout", rollouts(status));
}

const tile = (title, figure, bar, note) =>
  div("card tile", html("h2", {}, title), div("figure", figure), bar, div("note", note));
const outOf = (part, whole) => [count(part), html("small", {}, ` / ${count(whole)}`)];
const onChannel = (status) => status.devices.filter((device) => device.presence !== "elsewhere");

function tally(devices, states, has) {
  const counted = states.map((state) => [state, devices.filter((device) => has(device, state)).length]);
  return counted
    .filter(([, found]) => found)
    .map(([state, found]) => `${count(found)} ${STATES[state][0].toLowerCase()}`)
    .join(", ");
}

function releaseTile({ release, releases, at }) {
  if (!release) return tile("Release", NONE, null, "Nothing is published yet");
  const published = releases.find((each) => each.version === release.origin);
  const who = published?.who ? ` by ${published.who}` : "";
  return tile("Release", [origin(release), html("small", {}, ` ${why(release)}`)], null, [
    div("mono", release.tag),
    published && `${age(at - published.at)} ago${who}`,
  ]);
}

function onlineTile(status) {
  const devices = onChannel(status);
  const online = devices.filter((device) => device.presence === "online").length;
  const absent = ["offline", "silent", "unknown", "stopped", "never"];
  const note = tally(devices, absent, (device, state) => device.presence === state);
  const otherwise = devices.length ? "Every robot reports" : "No robot is enrolled";
  const bar = meter([online / devices.length, "good"]);
  return tile("Online", outOf(online, devices.length), bar, note || otherwise);
}

function targetTile(status) {
  const devices = status.devices.filter((device) => device.seen_at != null && device.target);
  const right = devices.filter((device) => !device.is_behind).length;
  const note = `${count(devices.length - right)} behind, of those that have reported`;
  return tile("Up to date", outOf(right, devices.length), meter([right / devices.length, "info"]), note);
}

function attentionTile(status) {
  const devices = onChannel(status);
  const troubled = devices.filter((device) => device.problems.length).length;
  const note = tally(devices, Object.keys(STATES), (device, state) => device.problems.includes(state));
  const figure = span(troubled ? "toned bad" : null, count(troubled));
  return tile("Need attention", figure, meter([troubled / devices.length, "bad"]), note || "No problems");
}

function bytesTile({ totals: { bytes_received: received, whole_bytes: whole } }) {
  if (!whole) return tile("Bytes saved", NONE, null, "No release has been delivered yet");
  const share = 1 - received / whole;
  const figure = share > 0 ? [size(whole - received), html("small", {}, ` ${Math.floor(100 * share)}%`)] : "0 B";
  const note = `${size(received)} received, against ${size(whole)} with each release sent whole`;
  return tile("Bytes saved", figure, meter([share, "info"]), note);
}

function rollouts({ rollouts: [latest, ...earlier], is_staged, at }) {
  if (!latest) {
    const text = is_staged
      ? "The next release goes to canaries first."
      : "Each release goes to every robot at once. To try it on canaries first, see edge-pulse rollout.";
    return div("empty", text);
  }
  const when = latest.is_open ? `for ${age(at - latest.started_at)}` : `${age(at - latest.ended_at)} ago`;
  return [
    div("headline", html("b", {}, `v${latest.candidate}`), span("note", `against v${latest.baseline}`),
      statePill(latest), span("note last", when)),
    stages(latest),
    html("table", { class: "comparison" },
      html("tr", {}, ["", "Episodes", "Mean return"].map((title) => html("th", {}, title))),
      side(`Candidate v${latest.candidate}`, latest.candidate_episodes, latest.candidate_mean),
      side(`Baseline v${latest.baseline}`, latest.baseline_episodes, latest.baseline_mean)),
    html("p", { class: "reason" }, latest.reason),
    earlier.length > 0 && div("earlier", span("note", "Before"), earlier.map((each) =>
      html("span", { title: each.reason }, statePill(each, `v${each.candidate} `)))),
  ];
}

function statePill({ state }, prefix = "") {
  const [label, tone] = ROLLOUT_STATES[state];
  return span(`pill ${tone}`, prefix ? prefix + label.toLowerCase() : label);
}

const side = (name, episodes, mean) =>
  html("tr", {}, [name, count(episodes), number(mean)].map((text) => html("td", {}, text)));

function stages(rollout) {
  const steps = Array.from({ length: rollout.stages + 1 }, (_, index) => {
    const stage = index + 1;
    const isDone = rollout.state === "promoted" || stage < rollout.stage;
    const isCurrent = !isDone && stage === rollout.stage;
    const tone = isDone ? "good" : isCurrent ? ROLLOUT_STATES[rollout.state][1] : "";
    const reach = `${plural(rollout.canaries.length, "robot")}, ${Math.round(100 * rollout.share)}%`;
    const name = stage > rollout.stages ? "Everyone" : `Stage ${stage}`;
    return html("li", { class: tone }, name, isCurrent && div("note", reach));
  });
  return html("ol", { class: "stages" }, steps);
}
