// The latest rollout, a release that is held back, and who gets the next one.

import { div, html, pill, render, robotButton, span, time } from "./dom.js";
import { ROLLOUT_STATES, age, count, number, plural } from "./words.js";

const MOST_CANARIES_NAMED = 10;
const NEXT = {
  everyone: "The next release goes to everyone at once.",
  canaries: "The next release goes to canaries first.",
  nobody: "The next release waits until the channel is unpinned.",
};

export function renderRollout({ rollouts: [latest, ...earlier], held_back: held, next_release, is_staged, at }) {
  // A withdrawn candidate has its reason in the rollout already.
  const isTold = held?.state === "withdrawn" && held.version === latest?.candidate && held.reason === latest.reason;
  render(
    "rollout",
    held && !isTold && html("div", { class: "notice warn", "data-key": "held" },
      html("b", {}, `v${held.version} is ${held.state}`), ": ", html("bdi", {}, held.reason)),
    latest && html("div", { "data-key": "latest" }, rollout(latest, at)),
    earlier.length > 0 && div("earlier", span("note", "Before"), earlier.map(({ candidate, state }) =>
      pill([`v${candidate} ${ROLLOUT_STATES[state][0].toLowerCase()}`, ROLLOUT_STATES[state][1]]))),
    html("p", { class: "next", "data-key": "next" }, NEXT[next_release],
      !is_staged && div("note", "Rollouts are off. To try releases on canaries first, run edge-pulse rollout enable.")),
  );
}

function rollout(latest, now) {
  const { candidate, baseline, canaries, is_open } = latest;
  const when = is_open ? `for ${age(now - latest.started_at)}` : time(latest.undone_by?.at ?? latest.ended_at, now);
  const unnamed = canaries.length - MOST_CANARIES_NAMED;
  return [
    div("headline", html("b", {}, `v${candidate}`), span("note", `against v${baseline}`),
      pill(ROLLOUT_STATES[latest.state]), span("note last", when)),
    stages(latest),
    html("table", { class: "comparison" },
      html("tr", {}, ["", "Episodes", "Mean return"].map((title) => html("th", {}, title))),
      side(`Candidate v${candidate}`, latest.candidate_episodes, latest.candidate_mean),
      side(`Baseline v${baseline}`, latest.baseline_episodes, latest.baseline_mean)),
    // A reason may begin with a robot's name, so it gets no capital.
    html("p", { class: "reason" }, latest.reason && [is_open ? "Now: " : "Why: ", latest.reason]),
    canaries.length > 0 && html("p", { class: "reason canaries" }, "Canaries: ",
      [...canaries].sort().slice(0, MOST_CANARIES_NAMED).map((name, index) => [index > 0 && ", ", robotButton(name)]),
      unnamed > 0 && ` and ${count(unnamed)} more`),
  ];
}

const side = (name, episodes, mean) =>
  html("tr", {}, [name, count(episodes), number(mean)].map((text) => html("td", {}, text)));

function stages(rollout) {
  const everyone = rollout.stages + 1;
  const reached = rollout.state === "promoted" || rollout.undone_by ? everyone : rollout.stage;
  const steps = Array.from({ length: everyone }, (_, index) => {
    const stage = index + 1;
    const tone = stage < reached ? "good" : stage === reached ? ROLLOUT_STATES[rollout.state][1] : "";
    const reach = `${plural(rollout.canaries.length, "robot")}, ${Math.round(100 * rollout.share)}%`;
    if (stage === everyone) return html("li", { class: tone }, "Everyone");
    return html("li", { class: tone }, `Stage ${stage}`, stage === reached && div("note", reach));
  });
  return html("ol", { class: "stages" }, steps);
}
