// The header, and the alert that says why the page may not show the fleet as it is.

import { html, render, span } from "./dom.js";
import { age, clock, linkState } from "./words.js";

const CAUSES = { login: ": it refused the login", certificate: ": a certificate was refused", access: ": it passes nothing on" };

// `failure` says why the server gave no new status.
export function renderHeader(status, view, failure) {
  const [label, tone] = linkState(failure ? { state: "lost" } : status.broker);
  document.getElementById("link").className = `pill ${tone}`;
  render("link", label);
  render("alert", failure ? lostAlert(status, failure) : alerts(status, view));
  if (!status) return;
  const troubled = status.channels.reduce((sum, each) => sum + each.troubled, 0);
  const warning = ["bad", "warn"].includes(tone) ? `${label} · ` : "";
  document.title = `${troubled ? `(${troubled}) ` : ""}${warning}${status.channel} · edge-pulse`;
  const fact = (name, value) => span("fact", `${name} `, html("b", {}, value));
  render("about", fact("channel", status.channel), fact("fleet", status.fleet), fact("trust epoch", status.epoch));
}

const alert = (tone, headline, ...rest) => html("p", { class: tone }, html("b", {}, headline), " ", rest);

const lostAlert = (status, failure) =>
  alert("bad", `${failure}.`,
    status && `Robots are unknown, and the rest is as of ${clock(status.broker.since)}. `, "Trying again.");

function alerts(status, view) {
  return [
    brokerAlert(status),
    status.is_disk_full && alert("bad", "The fleet folder's disk is full.", "No release or report is stored; free some room."),
    view.channel && view.channel !== status.channel &&
      alert("warn", `This fleet has no channel named ${view.channel}.`, `This is ${status.channel}.`),
  ];
}

function brokerAlert({ broker, at }) {
  if (!broker) {
    return alert("warn", "Nobody serves this channel.",
      "No report is heard and no release is sent, so its robots are unknown. Run edge-pulse serve.");
  }
  if (!["unreachable", "connecting", "stalled"].includes(broker.state)) return null;
  const since = [
    html("time", { datetime: new Date(broker.since * 1000).toISOString() }, clock(broker.since)),
    html("span", { "aria-hidden": true }, ` (${age(at - broker.since)})`), // or it would be read out each second
  ];
  if (broker.state === "connecting") {
    return alert("warn", ["Connecting to the broker since ", since, "."], `Robots are unknown until ${broker.address} answers.`);
  }
  const what = broker.state === "stalled" ? "Serving has stalled" : "The broker is unreachable";
  return alert("bad", [`${what} since `, since, `${CAUSES[broker.cause] ?? ""}.`],
    "Robots are unknown until it is back.", html("br", {}), broker.problem);
}
