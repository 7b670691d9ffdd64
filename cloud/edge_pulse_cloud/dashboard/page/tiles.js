// The channel at a glance, and what needs attention in the whole fleet.

import { div, fileName, html, meter, render, span, time } from "./dom.js";
import { linkTo } from "./place.js";
import { NONE, STATES, changed, count, linkState, origin, publication, size, step, why } from "./words.js";

const MOST_CHANNELS_NAMED = 4;

export function renderTiles(status) {
  const summary = status.channels.find((each) => each.channel === status.channel);
  render("tiles", [releaseTile, onlineTile, targetTile, attentionTile, bytesTile].map((each) => each(status, summary)));
}

const tile = (kind, title, figure, bar, note) =>
  div(`card tile ${kind}`, html("h2", {}, title), div("figure", figure), bar, div("note", note));
const outOf = (part, whole) => [part, html("small", {}, ` / ${count(whole)}`)];

const tally = (states, countOf) =>
  states.filter(countOf).map((state) => `${count(countOf(state))} ${STATES[state][0].toLowerCase()}`).join(", ");

// Who pinned or rolled back, when and why.
export const changeNotice = (change, now) =>
  div("notice warn", html("b", {}, changed(change)), ", ", time(change.at, now), change.who && `, by ${change.who}`,
    change.reason && [": ", html("bdi", {}, change.reason)]);

function releaseTile(status, { provenance: source }) {
  const { release, at } = status;
  if (!release) return tile("release", "Release", NONE, null, "Nothing is published yet");
  const published = publication(status, release);
  return tile("release", "Release", [origin(release), html("small", {}, ` ${why(release)}`)], null, [
    source?.label && div("label", source.label),
    div(null, source?.file ? fileName(source.file) : span("mono", release.tag), step(source) && `, ${step(source)}`),
    release.change
      ? changeNotice(release.change, at)
      : published && div(null, "Published ", time(published.at, at), published.who && ` by ${published.who}`),
  ]);
}

function onlineTile(status, { online, unknown, devices }) {
  const absent = ["offline", "silent", "unknown", "stopped", "never"];
  const note = tally(absent, (state) => status.devices.filter((device) => device.presence === state).length);
  const otherwise = devices ? "Every robot reports" : status.devices.length ? "No robot is on this channel" : "No robot is enrolled";
  const bar = meter([online / devices, "good"], [unknown / devices, "idle"]);
  return tile("online", "Online", outOf(unknown && !online ? "?" : count(online), devices), bar, note || otherwise);
}

function targetTile({ release }, { devices, behind, unknown }) {
  if (!release) return tile("current", "Up to date", NONE, null, "There is nothing to run yet");
  const note = `${count(behind)} behind, ${unknown ? "as last reported" : "of those that have reported"}`;
  const bar = meter([(devices - behind) / devices, unknown ? "idle" : "info"]);
  return tile("current", "Up to date", outOf(count(devices - behind), devices), bar, note);
}

// Why a channel may have problems that nobody can see.
function doubtOf({ broker, unknown }) {
  if (!["connected", "unknown"].includes(broker?.state)) return linkState(broker)[0].toLowerCase();
  return unknown > 0 && `${count(unknown)} not heard yet`;
}

function attentionTile({ channels, is_disk_full }, own) {
  const total = (field) => channels.reduce((sum, each) => sum + each[field], 0);
  const problems = (summary) => tally(Object.keys(STATES), (state) => summary.problems[state]);
  const others = channels.filter((each) => each !== own && (each.troubled || doubtOf(each)));
  others.sort((first, second) => second.troubled - first.troubled);
  const notes = [
    own.troubled > 0 && html("button", { "data-filter": "Need attention" }, problems(own)),
    doubtOf(own) && `Cannot tell: ${doubtOf(own)}`,
    is_disk_full && "Cannot tell: the disk is full",
    ...others.slice(0, MOST_CHANNELS_NAMED).map((each) =>
      html("a", { href: linkTo({ channel: each.channel, filter: each.troubled && "Need attention" }) },
        html("bdi", {}, each.channel), `: ${[problems(each), doubtOf(each)].filter(Boolean).join(", ")}`)),
    others.length > MOST_CHANNELS_NAMED && `and ${others.length - MOST_CHANNELS_NAMED} more`,
  ].filter(Boolean);
  const troubled = total("troubled");
  const figure = troubled ? span("toned bad", count(troubled)) : notes.length ? span("toned warn", "?") : "0";
  return tile("attention", "Need attention", [figure, channels.length > 1 && html("small", {}, " on all channels")],
    meter([troubled / total("devices"), "bad"]), notes.length ? notes.map((note) => div(null, note)) : "No problems");
}

function bytesTile({ totals: { bytes_received: received, whole_bytes: whole } }) {
  if (!whole) return tile("bytes", "Bytes saved", NONE, null, "No release has been delivered yet");
  const share = 1 - received / whole;
  const figure = share > 0 ? [size(whole - received), html("small", {}, ` ${Math.floor(100 * share)}%`)] : "0 B";
  const note = `${size(received)} received, against ${size(whole)} with each release sent whole`;
  return tile("bytes", "Bytes saved", figure, meter([share, "info"]), note);
}
