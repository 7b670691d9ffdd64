// Builds and updates the page. Strings become text nodes, never markup.

import { ago, clock } from "./words.js";

const LEAST_CUT_LETTERS = 10;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const div = (classes, ...children) => html("div", { class: classes }, children);
export const span = (classes, ...children) => html("span", { class: classes }, children);

// Changes only what differs, so that focus, selected text and scrolling survive.
// An element with a `data-key` stays the same element wherever it moves among its siblings.
export function render(id, ...children) {
  patchChildren(document.getElementById(id), html("div", {}, children));
}

function patchChildren(old, fresh) {
  const keyOf = (node) => node.dataset?.key;
  const existing = [...old.childNodes];
  const keyed = new Map(existing.filter(keyOf).map((node) => [keyOf(node), node]));
  const plain = existing.filter((node) => !keyOf(node)).values();
  const wanted = [...fresh.childNodes].map((node) => {
    const match = keyOf(node) ? keyed.get(keyOf(node)) : plain.next().value;
    keyed.delete(keyOf(node));
    return match?.nodeName === node.nodeName ? patch(match, node) : node;
  });
  const kept = new Set(wanted);
  for (const node of existing) if (!kept.has(node)) node.remove();
  if (wanted.some((node, index) => node !== old.childNodes[index])) arrange(old, wanted);
}

// Moving a node takes its focus and selection away, so the others move around the one in use.
function arrange(parent, nodes) {
  const holding = (inner) => nodes.find((node) => node.contains(inner));
  const fixed = holding(document.activeElement) ?? holding(getSelection().anchorNode);
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next || node === fixed) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType === Node.TEXT_NODE) return fresh;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
  return old;
}

// Names differ at their ends, so a long one is cut in the middle. All of it can still be copied.
export function keepingEnd(text, kept = 10) {
  const letters = [...text];
  if (letters.length <= kept + LEAST_CUT_LETTERS) return span("whole", text);
  const [start, end] = [letters.slice(0, -kept), letters.slice(-kept)];
  return html("span", { class: "whole", title: text }, span("start", start.join("")), span("end", end.join("")));
}

// A step often comes before a suffix, as in ppo_1000000_steps.zip.
export const fileName = (text) => keepingEnd(text, 18);

export const robotButton = (name) =>
  html("button", { class: "name", "data-device": name, "data-key": name, "aria-label": name }, keepingEnd(name));

export const pill = ([label, tone]) => span(`pill ${tone}`, label);

export const time = (at, now) =>
  html("time", { datetime: new Date(at * 1000).toISOString(), title: clock(at) }, ago(now - at));

// `parts` are pairs of a share from 0 to 1 and a tone.
export function meter(...parts) {
  let start = 0;
  const bars = parts.map(([share, tone]) => {
    const width = 100 * Math.max(0, Math.min(1, share || 0));
    start += width;
    return svg("rect", { class: tone, x: `${start - width}%`, width: `${width}%`, height: "100%" });
  });
  return svg("svg", { class: "meter", "aria-hidden": true }, bars);
}
