// Polls the server, and follows what the viewer chooses.

import { renderChannels } from "./channels.js";
import { renderChart } from "./chart.js";
import { renderHeader } from "./header.js";
import { readPlace, writePlace } from "./place.js";
import { renderRobots } from "./robots.js";
import { renderRollout } from "./rollout.js";
import { NoAnswer, get, unheard } from "./server.js";
import { renderSide } from "./side.js";
import { renderStart } from "./start.js";
import { renderTiles } from "./tiles.js";
import { renderTimeline } from "./timeline.js";

const [POLL_MS, LEAST_REST_MS] = [500, 100];
const HIDDEN_POLL_MS = 15000; // keeps the tab's title true
const searchBox = document.getElementById("search");
const view = { sort: "State", direction: 1, page: 0, events: null };
let status = null; // what is shown
let heard = null; // the last one that the server gave, and when
let [turn, timer] = [0, 0];
let isSeeking = false; // a link named a robot, which may be on another channel

function draw() {
  if (!status) return;
  document.body.classList.toggle("searching", Boolean(view.search.trim()));
  document.body.classList.toggle("unpublished", !status.release);
  for (const part of [renderChannels, renderStart, renderTiles, renderChart, renderRollout, renderTimeline]) part(status);
  renderRobots(status, view);
  renderSide(status, view);
}

const reveal = (id) => document.getElementById(id).scrollIntoView({ block: "nearest" });
const deviceNamed = (name) => status?.devices.find((each) => each.name === name);

// A new call takes over from the one before, whose answers are dropped.
async function poll() {
  clearTimeout(timer);
  const [own, startedAt] = [++turn, performance.now()];
  const isOvertaken = () => own !== turn;
  try {
    await refresh(isOvertaken);
  } catch (error) {
    if (isOvertaken()) return;
    const isFault = !(error instanceof NoAnswer);
    if (isFault) reportError(error);
    status = heard && unheard(heard.status, (Date.now() - heard.atMs) / 1000);
    renderHeader(status, view, isFault ? "This page has failed; reload it" : error.message);
    draw();
  } finally {
    const restMs = (document.hidden ? HIDDEN_POLL_MS : POLL_MS) - (performance.now() - startedAt);
    if (!isOvertaken()) timer = setTimeout(poll, Math.max(LEAST_REST_MS, restMs));
  }
}

async function refresh(isOvertaken) {
  const fresh = (await get("status.json", { channel: view.channel })) ?? (await get("status.json", {}));
  if (isOvertaken()) return;
  if (!fresh) throw new NoAnswer("The server has no status");
  const isNews = fresh.at !== status?.at;
  [status, heard] = [fresh, { status: fresh, atMs: Date.now() }];
  const device = deviceNamed(view.robot);
  const home = isSeeking && device?.channel;
  if (isNews || isSeeking) draw();
  renderHeader(status, view, null);
  if (isSeeking && (view.robot || view.filter)) reveal(view.robot ? "side" : "listing");
  isSeeking = false;
  if (home) return go({ channel: home });
  if (device && (isNews || !view.events)) {
    const answer = await get("events.json", { device: device.name, channel: status.channel });
    if (isOvertaken()) return;
    view.events = answer?.events ?? [];
    renderSide(status, view);
  }
}

function show(changes) {
  const before = { ...view };
  Object.assign(view, changes);
  const differs = (...keys) => keys.some((key) => view[key] !== before[key]);
  if (searchBox.value.normalize() !== view.search) searchBox.value = view.search;
  if (differs("channel", "search", "filter", "sort", "direction")) view.page = 0;
  if (differs("channel", "robot")) {
    view.events = null;
    poll();
  }
  if (!differs("channel")) draw();
}

function go(changes, isNewEntry = false) {
  show(changes);
  writePlace(view, isNewEntry);
}

function followLink() {
  isSeeking = true;
  document.querySelector("#robots :focus")?.blur(); // or its row would come along
  show(readPlace());
}

// The panel takes the place of the channel's events, so a focus on either would be lost.
const isFocusInSide = () => document.getElementById("side").contains(document.activeElement);

function select(robot) {
  const [channel, wasInSide] = [deviceNamed(robot)?.channel, isFocusInSide()];
  go(channel ? { robot, channel } : { robot }, Boolean(channel));
  if (wasInSide) document.querySelector("[data-close]")?.focus();
  reveal("side");
}

function closePanel() {
  const [{ robot }, wasInSide] = [view, isFocusInSide()];
  go({ robot: "" });
  const own = [...document.querySelectorAll(":is(#robots, #side) .name")].find((each) => each.dataset.device === robot);
  if (wasInSide) (own ?? document.querySelector("#filters button")).focus();
}

document.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-device], [data-close], [data-filter], [data-sort], [data-page]");
  if (!control) return;
  const { device, close, filter, sort, page } = control.dataset;
  if (device) select(device);
  if (close) closePanel();
  if (sort) show({ sort, direction: sort === view.sort ? -view.direction : 1 });
  if (page) show({ page: Number(page) });
  if (filter) {
    go({ filter: filter === "All" ? "" : filter, search: "" });
    if (!control.closest("#listing")) reveal("listing");
  }
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || !view.robot) return;
  event.preventDefault(); // or it would clear the search too
  closePanel();
});
searchBox.addEventListener("input", () => go({ search: searchBox.value.normalize() }));
searchBox.addEventListener("keydown", (event) => {
  const first = document.querySelector(".searching #robots .name");
  if (event.key !== "Enter" || event.isComposing || !first) return;
  event.preventDefault();
  first.focus(); // which also puts a phone's keyboard away
  select(first.dataset.device);
});
document.addEventListener("visibilitychange", poll);
addEventListener("hashchange", followLink);
addEventListener("resize", () => status && renderChart(status));
followLink();
