// The selected robot with its events, or else the whole channel's events.

import { div, html, render, robotButton, span, time } from "./dom.js";
import { linkTo } from "./place.js";
import { statePills } from "./robots.js";
import { changeNotice } from "./tiles.js";
import { STATES, age, clock, count, number, origin, plural, publication, size, statesOf, why } from "./words.js";

const EVENTS = {
  online: ["came online", "good"],
  offline: ["lost its connection", "bad"],
  stopped: ["stopped", "idle"],
  activated: ["activated", "info"],
  rejected: ["rejected", "bad"],
  stale: ["went stale", "warn"],
  fresh: ["is up to date again", "good"],
  duplicate: ["is run by two agents at once", "bad"],
};

export function renderSide(status, view) {
  document.getElementById("side").classList.toggle("open", Boolean(view.robot));
  if (!view.robot) {
    render("side", html("h2", {}, "Recent events"), events(status.events, status.at, true));
    return;
  }
  const device = status.devices.find((each) => each.name === view.robot);
  render(
    "side",
    div("headline", html("h3", {}, view.robot), device && statePills(device),
      html("button", { class: "last", "data-close": true, "data-key": "close" }, "Close")),
    device ? details(device, status, view) : div("empty", "No robot of this name is enrolled."),
  );
}

function details(device, status, view) {
  const { name, channel, target, rejection } = device;
  if (channel) return div("empty", "It reports on ", html("a", { href: linkTo({ channel, robot: name }) }, channel), ".");
  const troubles = statesOf(device).filter((state) => !["online", "behind", "rejected"].includes(state));
  return [
    div(null,
      troubles.map((state) => div(`notice ${STATES[state][1]}`, STATES[state][2])),
      rejection && div(`notice rejection ${device.problems.includes("rejected") ? "bad" : "idle"}`,
        html("b", {}, `Rejected ${origin(rejection.release)}`), ", ", time(rejection.at, status.at),
        div("reason", rejection.reason)),
      target?.change && changeNotice(target.change, status.at)),
    html("dl", {}, facts(device, status).filter(([, value]) => value).map(([title, value]) =>
      [html("dt", { "data-key": `dt ${title}` }, title), html("dd", { "data-key": `dd ${title}` }, value)])),
    html("h2", {}, "Recent events"),
    view.events ? events(view.events, status.at, false) : div("empty", "Loading"),
  ];
}

function facts(device, status) {
  const { running, held, target, returns, counts } = device;
  const isSeen = device.seen_at != null;
  const published = publication(status, running);
  const source = published?.provenance ?? {};
  const metadata = Object.entries(source.metadata ?? {});
  const isReissued = running && running.version !== running.origin;
  return [
    ["Runs", running ? origin(running) + (published?.same_as ? `, the same content as v${published.same_as}` : "") : isSeen && "nothing"],
    ["Label", source.label],
    ["Checkpoint", source.file ?? (running && "not recorded")],
    ["Step", source.step != null && count(source.step)],
    ["Run", source.run],
    ["Trainer", source.trainer],
    ["Metadata", metadata.length > 0 && metadata.map(([key, value]) => div(null, html("bdi", {}, key), "=", html("bdi", {}, value)))],
    ["Published", published && clock(published.at) + (published.who && ` by ${published.who}`)],
    ["Digest", running && [span("mono", running.tag), isReissued && span("note", ` sent as ${running.version}`)]],
    ["Should run", target && `${origin(target)}, ${why(target)}`],
    ["Holds", held && held.tag !== running?.tag && origin(held)],
    ["Return", returns && `${number(returns.mean)} ± ${number(returns.deviation)} on ${origin(returns)}`],
    ["Episodes", returns && `${count(returns.episodes)}, with ${plural(returns.falls, "fall")}` +
      (returns.is_mixed ? "; they began on another release" : "")],
    ["Deadlines", isSeen && `${count(counts.missed_deadlines)} missed`],
    ["Traffic", isSeen && `${size(counts.bytes_received)} received, ${size(counts.bytes_sent)} sent`],
    ["Groups", device.groups.join(", ")],
    ["Last report", isSeen && `${age(status.at - device.seen_at)} ago, at trust epoch ${device.epoch}`],
  ];
}

function events(list, now, namesDevices) {
  if (!list.length) return div("empty", "Nothing has been reported yet.");
  return html("ul", { class: "events" }, list.map((event) => {
    const [text, tone] = EVENTS[event.kind] ?? [event.kind, "idle"];
    return html("li", { class: `dotted ${tone}`, "data-key": `${event.at} ${event.kind} ${event.device}` },
      div("what",
        namesDevices && [robotButton(event.device), " "],
        event.version ? `${text} ${origin(event)}` : text,
        event.reason && div("reason", event.reason)),
      html("time", { title: clock(event.at) }, `${age(now - event.at)} ago`));
  }));
}
