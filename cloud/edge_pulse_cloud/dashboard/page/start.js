// The steps to a first release, until the channel has one and the fleet has a robot.

import { div, html, pill, render } from "./dom.js";

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export function renderStart({ release, devices, channel, broker }) {
  if (release && devices.length) {
    render("start");
    return;
  }
  const where = `--broker ${quoted(broker?.address || "BROKER_URL")}` +
    (channel === "default" ? "" : ` --channel=${quoted(channel)}`);
  const steps = [
    [devices.length, "Enroll a robot.", "Copy the folder that this makes to the robot.",
      "edge-pulse enroll fleet robot-1 --out robot-1"],
    [devices.some((device) => device.seen_at != null), "Start its agent.", "To drive a simulated robot, add --robot gym:Hopper-v5.",
      `edge-pulse agent --identity robot-1 ${where}`],
    [release, "Publish a checkpoint.", "It may also be a Stable-Baselines3, rsl_rl, torch or npz file.",
      `edge-pulse publish policy.safetensors --fleet fleet ${where}`],
  ];
  render(
    "start",
    html("h2", {}, "Send your first release"),
    div("note", "Here ", html("span", { class: "mono" }, "fleet"), " is the folder that you gave to edge-pulse serve. ",
      "If the broker needs a login or a certificate, add the same options."),
    html("ol", {}, steps.map(([isDone, title, hint, command], index) =>
      html("li", {}, pill(isDone ? ["✓", "good"] : [String(index + 1), "info"]),
        div(null, html("b", {}, title), ` ${hint}`), html("code", { class: "mono" }, command)))),
  );
}
