// Releases, rollouts and operators' actions, in the server's words.

import { div, html, render, time } from "./dom.js";

const TONES = {
  publish: "info",
  pin: "warn",
  rollback: "bad",
  revoke: "bad",
  rollout_started: "canary",
  rollout_widened: "canary",
  rollout_canaries_changed: "canary",
  rollout_paused: "warn",
  rollout_resumed: "canary",
  rollout_promoted: "good",
  rollout_rolled_back: "bad",
};

export function renderTimeline({ timeline, at: now }) {
  const lines = timeline.map(({ at, action, who, text, detail }) =>
    html("li", { class: `dotted ${TONES[action] ?? "idle"}`, "data-key": `${at} ${text}` },
      div("what", text), div("reason", detail), div("note", who), time(at, now)));
  render("timeline", lines.length > 0 && [html("h2", {}, "Timeline"), html("ol", { tabindex: 0, "aria-label": "Timeline" }, lines)]);
}
