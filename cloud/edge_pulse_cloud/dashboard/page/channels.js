// The overview of a fleet that has several channels. Each card is a link.

import { div, fileName, html, keepingEnd, pill, render, span } from "./dom.js";
import { linkTo } from "./place.js";
import { ROLLOUT_STATES, count, linkState, origin, step } from "./words.js";

export function renderChannels({ channels, channel: shown }) {
  render("channels", channels.length > 1 && channels.map((each) => card(each, each.channel === shown)));
}

function card(summary, isShown) {
  const { channel, broker, release, provenance: source, troubled, online, devices, unknown, behind } = summary;
  const name = source?.label ?? source?.file;
  const robots = [(online || !unknown) && `${count(online)} of ${count(devices)} online`,
    unknown && `${count(unknown)} unknown`, behind && `${count(behind)} behind`];
  return html("a", { class: "card", href: linkTo({ channel }), "data-key": channel, "aria-current": isShown },
    div("headline", html("h2", {}, keepingEnd(channel)),
      broker?.state !== "connected" && pill(linkState(broker)),
      troubled > 0 && pill([`${count(troubled)} need${troubled === 1 ? "s" : ""} attention`, "bad"])),
    div("note", release ? html("b", {}, origin(release)) : "Nothing is published",
      name && [" ", fileName(name)], step(source) && `${name ? "," : ""} ${step(source)}`),
    div("note", robots.filter(Boolean).join(", "), news(summary).map((each) => [" · ", each])));
}

function news({ release, rollout, held_back: held }) {
  const toned = (tone, text) => span(`toned ${tone}`, text);
  return [
    release?.why === "channel_pin" && toned("warn", "pinned"),
    rollout?.is_open && toned(ROLLOUT_STATES[rollout.state][1],
      `v${rollout.candidate} ${rollout.state === "paused" ? "paused" : "in rollout"}`),
    held && toned("warn", `v${held.version} ${held.state}`),
  ].filter(Boolean);
}
