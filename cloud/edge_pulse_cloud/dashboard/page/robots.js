// The map and the table of robots.

import { div, html, render, span } from "./dom.js";
import { NONE, STATES, age, count, number, origin, running, size, statesOf, version, why } from "./words.js";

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
  cell: (device, now) => (key(device) == null ? NONE : format(key(device), device, now)),
});
const counted = (name) => (device) => (device.seen_at == null ? null : device.counts[name]);

const COLUMNS = {
  Robot: { key: (device) => device.name, cell: nameCell },
  State: { key: (device) => SEVERITY.indexOf(statesOf(device)[0]), cell: statePills },
  Runs: { key: (device) => running(device)?.origin, cell: (device) => version(running(device)) },
  "Should run": { key: (device) => device.target?.origin, cell: targetCell },
  Return: numeric((device) => device.returns?.mean, returnCell),
  Falls: numeric((device) => device.returns?.falls, count),
  Missed: numeric(counted("missed_deadlines"), count),
  Received: numeric(counted("bytes_received"), size),
  Software: { key: (device) => device.software, cell: (device) => device.software ?? NONE },
  Seen: numeric((device) => device.seen_at, (at, _, now) => `${age(now - at)} ago`),
};

export function statePills(device) {
  return statesOf(device).map((state) => {
    const [label, tone, meaning] = STATES[state];
    return html("span", { class: `pill ${tone}`, title: meaning }, label);
  });
}

function nameCell({ name, groups }) {
  const names = groups.join(", ");
  return [html("button", { class: "name", title: name }, name), html("span", { class: "groups", title: names }, names)];
}

function targetCell({ target }) {
  if (!target) return NONE;
  const isOwn = target.why === "canary" || target.why.endsWith("_pin");
  return [origin(target), isOwn && span(`why ${target.why === "canary" ? "canary" : "idle"}`, why(target))];
}

function returnCell(mean, device) {
  const { origin: on, is_mixed } = device.returns;
  const isOther = on != null && on !== running(device)?.origin;
  return [isOther && span("note", `on v${on} `), (is_mixed ? "~" : "") + number(mean)];
}

function matches(device, terms) {
  const text = [device.name, ...device.groups, device.software ?? "", device.rejection?.reason ?? ""].join("\n").toLowerCase();
  return terms.every((term) => text.includes(term) || term === origin(running(device)));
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
  const terms = view.search.normalize().toLowerCase().split(/\s+/).filter(Boolean);
  const found = status.devices.filter((device) => matches(device, terms));
  const listed = sorted(found.filter(FILTERS[view.filter]), view);
  const lastPage = Math.max(0, Math.ceil(listed.length / PAGE_ROWS) - 1);
  view.page = Math.min(view.page, lastPage);
  const start = view.page * PAGE_ROWS;
  const rows = listed.slice(start, start + PAGE_ROWS);

  render("map", status.devices.length > PAGE_ROWS && map(status.devices, new Set(listed), view));
  render("filters", Object.entries(FILTERS).map(([name, test]) =>
    html("button", { "data-filter": name, "aria-pressed": name === view.filter },
      name, span("note", count(found.filter(test).length)))));
  render("robots", html("thead", {}, heading(view)), html("tbody", {}, rows.map((d) => row(d, status.at, view))));
  const turn = (label, page) =>
    html("button", { "data-page": page, disabled: page < 0 || page > lastPage ? "" : null }, label);
  const nothing = status.devices.length ? "No robot matches." : "Add a robot with edge-pulse enroll.";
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

function row(device, now, view) {
  const cells = Object.values(COLUMNS).map(({ cell, isNumber }) =>
    html("td", { class: isNumber ? "number" : null }, cell(device, now)));
  return html("tr", { "data-device": device.name, "aria-current": device.name === view.selected }, cells);
}

function map(devices, listed, view) {
  const order = { sort: devices.length > MAX_MAP_CELLS ? "State" : "Robot", direction: 1 };
  return sorted(devices, order).slice(0, MAX_MAP_CELLS).map((device) => {
    const [label, tone] = STATES[statesOf(device)[0]];
    return html("i", {
      class: `${tone}${listed.has(device) ? "" : " faded"}`,
      title: `${device.name}: ${label}`,
      "data-device": device.name,
      "aria-current": device.name === view.selected,
    });
  });
}
