// What the viewer looks at. It is kept in the URL, so links, reloads and the back button work.

const KEYS = ["channel", "robot", "search", "filter"];

export function readPlace() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(KEYS.map((key) => [key, (given.get(key) ?? "").normalize()]));
}

export const linkTo = (place) =>
  `#${new URLSearchParams(KEYS.filter((key) => place[key]).map((key) => [key, place[key]]))}`;

export function writePlace(place, isNewEntry) {
  const link = linkTo(place);
  history[isNewEntry ? "pushState" : "replaceState"](null, "", link === "#" ? location.pathname : link);
}
