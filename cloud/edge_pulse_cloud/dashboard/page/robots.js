// The map and the table of robots.

import { div, fileName, html, keepingEnd, render, robotButton, span } from "./dom.js";
import { NONE, STATES, age, count, number, origin, plural, size, statesOf, step, why } from "./words.js";

const PAGE_ROWS = 25;
const MAX_MAP_CELLS = 3000;
const SEVERITY = Object.keys(STATES);
const byName = new Intl.Collator("en", { numeric: true }).compare;

const FILTERS = {
  All: () => true,
  "Need attention": (device) => device.problems.length > 0,
  Behind: (device) => device.is_behind,
  "Not online": (device) => device.presence !== "online",
  Canaries: (device) => device.target?.why === "canary",
  Pinned: (device) => device.target?.why.endsWith("_pin"),
};

const numeric = (key, format) => ({
  key,
  isNumber: true,
  cell: (device, { now }) => (key(device) == null ? NONE : format(key(device), device, now)),
});
const counted = (name) => (device) => (device.seen_at == null ? null : device.counts[name]);

const COLUMNS = {
  Robot: { key: (device) => device.name, cell: nameCell },
  State: { key: (device) => SEVERITY.indexOf(statesOf(device)[0]), cell: statePills },
  Runs: { key: (device) => device.running?.origin, cell: runsCell },
  "Should run": { key: (device) => device.target?.origin, cell: targetCell },
  Return: numeric((device) => device.returns?.mean, returnCell),
  Falls: numeric((device) => device.returns?.falls, count),
  Missed: numeric(counted("missed_deadlines"), count),
  Received: numeric(counted("bytes_received"), size),
  Software: { isNumber: true, key: (device) => device.software, cell: (device) => device.software ?? NONE },
  Seen: numeric((device) => device.seen_at, (at, _, now) => `${age(now - at)} ago`),
};

export function statePills(device) {
  return statesOf(device).map((state) => {
    const [label, tone, meaning] = STATES[state];
    return html("span", { class: `pill ${tone}`, title: meaning },
      state === "elsewhere" ? ["On ", keepingEnd(device.channel)] : label);
  });
}

function nameCell({ name, groups }) {
  const names = groups.join(", ");
  return [robotButton(name), names && html("span", { class: "groups", title: names }, names)];
}

function runsCell({ running, seen_at }, { sources }) {
  if (!running) return seen_at == null ? NONE : "nothing";
  const source = sources.get(running.origin);
  const name = source?.file ?? source?.label;
  return [origin(running), name && span("source", fileName(name)), step(source) && span("source", step(source))];
}

function targetCell({ target }) {
  if (!target) return NONE;
  const isOwn = target.why === "canary" || target.why.endsWith("_pin");
  return [origin(target), isOwn && span(`why ${target.why === "canary" ? "canary" : "idle"}`, why(target))];
}

function returnCell(mean, device) {
  const { origin: on, is_mixed } = device.returns;
  const isOther = on != null && on !== device.running?.origin;
  return [isOther && span("note", `on v${on} `), (is_mixed ? "~" : "") + number(mean)];
}

function matches(device, terms, sources) {
  const source = sources.get(device.running?.origin);
  const known = [device.name, ...device.groups, device.software, device.rejection?.reason, source?.label, source?.file];
  const text = known.join("\n").toLowerCase();
  return terms.every((term) => text.includes(term) || (device.running && term === origin(device.running)));
}

// Over the whole fleet, with the robot of exactly that name first.
function found(devices, search, view, sources) {
  const [lower, terms] = [search.toLowerCase(), search.toLowerCase().split(/\s+/)];
  const exactness = ({ name }) => (name === search) + (name.toLowerCase() === lower);
  const matching = sorted(devices.filter((device) => matches(device, terms, sources)), view);
  return matching.sort((first, second) => exactness(second) - exactness(first));
}

function sorted(devices, { sort, direction }) {
  const keyed = devices.map((device) => [COLUMNS[sort].key(device), device]);
  keyed.sort(([a, first], [b, second]) => {
    if (a == null || b == null) return (a == null) - (b == null) || byName(first.name, second.name);
    return direction * (typeof a === "string" ? byName(a, b) : a - b) || byName(first.name, second.name);
  });
  return keyed.map(([, device]) => device);
}

export function renderRobots(status, view) {
  const sources = new Map(status.releases.map((each) => [each.version, each.provenance]));
  const own = status.devices.filter((device) => device.presence !== "elsewhere");
  const [search, filter] = [view.search.trim(), Object.hasOwn(FILTERS, view.filter) ? view.filter : "All"];
  // The robot with the focus stays in the list, and the pages turn with it.
  const focused = document.activeElement?.closest("#robots tr")?.dataset.device;
  const passes = (device) => device.name === focused || (device.presence !== "elsewhere" && FILTERS[filter](device));
  const listed = search ? found(status.devices, search, view, sources) : sorted(status.devices.filter(passes), view);
  const lastPage = Math.max(0, Math.ceil(listed.length / PAGE_ROWS) - 1);
  const focusedAt = listed.findIndex((device) => device.name === focused);
  view.page = focusedAt < 0 ? Math.min(view.page, lastPage) : Math.floor(focusedAt / PAGE_ROWS);
  const start = view.page * PAGE_ROWS;
  const rows = listed.slice(start, start + PAGE_ROWS);

  renderMap(own.length > PAGE_ROWS && !search ? own : [], new Set(listed), view);
  render("filters",
    Object.entries(FILTERS).map(([name, test]) =>
      html("button", { "data-filter": name, "aria-pressed": !search && name === filter },
        name, span("note", count(own.filter(test).length)))),
    search && span("note last", `${plural(listed.length, "robot")} found in the whole fleet`));
  render("robots", html("thead", {}, heading(view)),
    html("tbody", {}, rows.map((device) => row(device, { now: status.at, sources }, view))));
  const turn = (label, page) =>
    html("button", { "data-page": page, disabled: page < 0 || page > lastPage ? "" : null }, label);
  const nothing = own.length || search ? "No robot matches." : "No robot is on this channel.";
  render(
    "pages",
    !rows.length && div("empty", nothing),
    lastPage > 0 && [
      span("note", `${count(start + 1)}–${count(start + rows.length)} of ${count(listed.length)}`),
      turn("Previous", view.page - 1),
      turn("Next", view.page + 1),
    ],
  );
}

function heading({ sort, direction }) {
  const order = direction > 0 ? "ascending" : "descending";
  return html("tr", {}, Object.entries(COLUMNS).map(([name, { isNumber }]) =>
    html("th", { class: isNumber ? "number" : null, "aria-sort": name === sort ? order : null },
      html("button", { "data-sort": name }, name))));
}

function row(device, context, view) {
  const cells = Object.values(COLUMNS).map(({ cell, isNumber }) =>
    html("td", { class: isNumber ? "number" : null }, cell(device, context)));
  const { name } = device;
  return html("tr", { "data-key": name, "data-device": name, "aria-current": name === view.robot }, cells);
}

// It has thousands of cells and seldom changes, so it is built only when it does.
let mapDrawn = "";

function renderMap(devices, listed, view) {
  const order = { sort: devices.length > MAX_MAP_CELLS ? "State" : "Robot", direction: 1 };
  const cells = sorted(devices, order).slice(0, MAX_MAP_CELLS)
    .map((device) => [device.name, statesOf(device)[0], listed.has(device), device.name === view.robot]);
  const drawn = JSON.stringify(cells);
  if (drawn === mapDrawn) return;
  mapDrawn = drawn;
  render("map", cells.map(([name, state, isListed, isSelected]) =>
    html("i", {
      class: `${STATES[state][1]}${isListed ? "" : " faded"}`,
      title: `${name}: ${STATES[state][0]}`,
      "data-device": name,
      "aria-current": isSelected,
    })));
}
