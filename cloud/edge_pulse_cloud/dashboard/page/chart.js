// Return by version: a dot for each mean, and a bar for its spread.

import { div, render, span, svg } from "./dom.js";
import { count, number, plural } from "./words.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [214, 58, 24, 10, 40];
const [LEAST_WIDTH, LEAST_SLOT, LABEL_WIDTH] = [200, 12, 56];
const LEGEND = {
  good: "the channel's release",
  canary: "candidate",
  bad: "rolled back",
  info: "other releases",
  mixed: "episodes began on another release",
};

export function renderChart(status) {
  const width = Math.max(LEAST_WIDTH, document.getElementById("chart").clientWidth);
  const room = Math.max(1, Math.floor((width - LEFT - RIGHT) / LEAST_SLOT));
  const releases = contentsOf(status.releases).slice(-room);
  if (!releases.length) {
    render("chart", div("empty", "No robot has reported an episode yet."));
    return;
  }
  const { bottom, top, ticks } = axisOver(releases.flatMap(({ returns }) => extent(returns)));
  const y = (value) => TOP + ((HEIGHT - TOP - BOTTOM) * (top - value)) / (top - bottom);
  const slot = (width - LEFT - RIGHT) / releases.length;
  const x = (index) => LEFT + slot * (index + 0.5);
  const labelEvery = Math.ceil(LABEL_WIDTH / slot);
  const tones = releases.map((release) => toneOf(release, status));

  const grid = ticks.map((tick) => [
    svg("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${width - RIGHT}` }),
    svg("text", { x: LEFT - 8, y: y(tick) + 4, "text-anchor": "end" },
      Math.abs(tick) >= 1e6 ? tick.toExponential(2) : tick.toLocaleString("en-US", { maximumFractionDigits: 6 })),
  ]);
  const trend = releases.map(({ returns }, index) => `${x(index)},${y(returns.mean)}`).join(" ");
  const marks = releases.map(({ versions, returns }, index) => {
    const names = versions.map((version) => `v${version}`);
    const [low, high] = extent(returns).map(y);
    const radius = Math.min(5, slot / 4);
    const label = (row, text, classes) =>
      svg("text", { class: classes, x: x(index), y: HEIGHT - BOTTOM + 18 + 15 * row, "text-anchor": "middle" }, text);
    return svg("g", { class: `mark ${tones[index]} ${returns.is_mixed ? "mixed" : ""}` },
      svg("title", {}, `${names.join(" = ")}: ${number(returns.mean)} ± ${number(returns.deviation)} over ` +
        `${plural(returns.episodes, "episode")}, ${plural(returns.falls, "fall")}`),
      svg("rect", { x: x(index) - 1.6 * radius, y: high, width: 3.2 * radius, height: low - high, rx: 3 }),
      svg("circle", { cx: x(index), cy: y(returns.mean), r: radius }),
      (releases.length - 1 - index) % labelEvery === 0 &&
        [label(0, names.length > 1 ? `${names[0]} = ${names.at(-1)}` : names[0], "strong"), label(1, `n=${count(returns.episodes)}`)]);
  });
  if (releases.some(({ returns }) => returns.is_mixed)) tones.push("mixed");
  render(
    "chart",
    svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, role: "img", "aria-label": "Return by version" },
      grid, svg("polyline", { class: "trend", points: trend }), marks),
    div("legend", Object.keys(LEGEND).filter((t) => tones.includes(t)).map((t) => span(`dotted ${t}`, LEGEND[t])),
      releases.some(({ versions }) => versions.length > 1) && span(null, "= the same content, with its episodes together")),
  );
}

const extent = ({ mean, deviation }) => [mean - (deviation ?? 0), mean + (deviation ?? 0)];

// Oldest first. Robots count episodes by content, so one that was published again gets no second dot.
function contentsOf(releases) {
  const contents = new Map();
  for (const { version, same_as, returns } of releases.filter((each) => each.returns).reverse()) {
    const first = same_as ?? version;
    if (!contents.has(first)) contents.set(first, { versions: [first], returns });
    if (same_as) contents.get(first).versions.push(version);
  }
  return [...contents.values()];
}

function toneOf({ versions }, { release, rollouts }) {
  if (versions.includes(release?.origin)) return "good";
  const rollout = rollouts.find((each) => versions.includes(each.candidate));
  if (rollout?.is_open) return "canary";
  return rollout?.state === "rolled_back" || versions.includes(release?.change?.from_version) ? "bad" : "info";
}

// A range with a margin around the values, and round ticks within it.
function axisOver(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max(high - low, Math.abs(high) / 4) / 12 || 1;
  const [bottom, top] = [low - margin, high + margin];
  const least = (top - bottom) / 7;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10, 20].find((factor) => power * factor >= least);
  const [first, last] = [Math.ceil(bottom / step), Math.floor(top / step)];
  return { bottom, top, ticks: Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step) };
}
