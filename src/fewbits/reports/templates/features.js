const features = data.features.map(([number, count, peak, title, explained]) =>
  ({ number, count, peak, title, explained, label: labels[data.dictionary]?.[number] }));
const numbered = new Map(features.map((feature) => [String(feature.number), feature]));
const details = {};
const current = () => numbered.get(address().feature);
const rate = (feature) => Number((100 * feature.count / data.tokens).toPrecision(2)) + "%";

function row(feature, note) {
  const href = hashFor({ feature: feature.number });
  return make("a", { className: "row", href }, span("number", feature.number), featureTitle(feature.title, feature.label), span("soft", note));
}

function loadScript(src, done) {
  document.head.append(make("script", { src, onload: done, onerror: done }));
}

// The list. Only the rows in view exist, and one of them, the cursor's, takes the Tab key.
let listed = [], listedFor, cursor = 0, rowHeight, searchLoaded;
const rows = new Map();
const ORDERS = {
  "": (a, b) => a.match[0] - b.match[0] || Boolean(b.label) - Boolean(a.label) || a.number - b.number,
  common: (a, b) => b.count - a.count,
  rare: (a, b) => (a.count || 1e18) - (b.count || 1e18),
  strong: (a, b) => b.peak - a.peak,
  varied: (a, b) => (a.explained ?? 2) - (b.explained ?? 2),
};

function searchable(entries) {
  for (const feature of features) Object.assign(feature, { entry: entries[feature.number], folded: undefined });
  searchLoaded = "whole";
}

function loadSearch() {
  searchLoaded = "soon";
  loadScript("search.js", () => {
    if (searchLoaded !== "whole") searchLoaded = "never";
    show();
  });
}

function fillList() {
  const query = fold(address().q.replaceAll("\\n", "\n"));
  if (query && !searchLoaded) loadSearch();
  const wanted = [address().q, $("sort").value, searchLoaded].join("\n");
  if (wanted === listedFor) return;
  listedFor = wanted;
  for (const feature of features) feature.match = query ? match(feature, query) : [0];
  listed = features.filter((feature) => feature.match).sort(ORDERS[$("sort").value]);
  const caveat = { soon: " so far", never: " in titles (search.js is missing)" }[query && searchLoaded] ?? "";
  $("found").textContent = `${listed.length.toLocaleString("en")} found${caveat}`;
  const focused = $("list").contains(document.activeElement);
  rowHeight = query ? 48 : 30;
  rows.clear();
  $("list").replaceChildren();
  $("list").style.height = rowHeight * listed.length + "px";
  moveCursor(0, focused);
}

function drawRows() {
  const first = Math.max(0, Math.floor($("scroller").scrollTop / rowHeight) - 10);
  const last = Math.min(listed.length, first + Math.ceil($("scroller").clientHeight / rowHeight) + 20);
  const wanted = new Set(Array.from({ length: Math.max(0, last - first) }, (_, i) => first + i));
  if (listed[cursor]) wanted.add(cursor);
  for (const [place, link] of rows) {
    if (!wanted.has(place) && link !== document.activeElement) {
      link.remove();
      rows.delete(place);
    }
  }
  const open = current();
  for (const place of wanted) {
    const feature = listed[place];
    if (!rows.has(place)) {
      const link = row(feature, rate(feature));
      if (feature.match[1]) link.append(make("small", { className: "reason" }, feature.match[1]));
      Object.assign(link.style, { top: place * rowHeight + "px", height: rowHeight + "px" });
      $("list").insertBefore(link, rows.get(Math.min(...[...rows.keys()].filter((other) => other > place))) ?? null);
      rows.set(place, link);
    }
    Object.assign(rows.get(place), { tabIndex: place === cursor ? 0 : -1, ariaCurrent: feature === open ? "page" : null });
  }
}

function moveCursor(place, focus) {
  cursor = Math.max(0, Math.min(place, listed.length - 1));
  const view = $("scroller");
  view.scrollTop = Math.min(cursor * rowHeight, Math.max(view.scrollTop, (cursor + 1) * rowHeight - view.clientHeight));
  drawRows();
  if (focus) rows.get(cursor)?.focus({ preventScroll: true });
}

function firstInView() {
  const top = Math.ceil($("scroller").scrollTop / rowHeight), inView = $("scroller").clientHeight / rowHeight;
  return cursor >= top - 1 && cursor < top + inView ? cursor : top;
}

$("scroller").onscroll = () => {
  cursor = firstInView();
  drawRows();
};
$("scroller").onkeydown = (event) => {
  const page = Math.floor($("scroller").clientHeight / rowHeight);
  const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -listed.length, End: listed.length }[event.key];
  if (!step) return;
  event.preventDefault();
  moveCursor(cursor + step, true);
};

// A feature's page.
function examples({ strongest, weaker, peak, count }) {
  if (!count) return [heading("Examples"), box("card", "This feature never fires on this text.")];
  const group = (title, passages) => passages.length ? [heading(title), box("card examples", passages.map((e) => passage(e, peak)))] : [];
  const edge = (band) => short(peak * band / (weaker.length + 1));
  const bands = weaker.map((passages, band) => group(`Weaker: ${edge(band)} to ${edge(band + 1)}`, passages)).reverse();
  const few = strongest.length < data.strongest;
  const title = few ? `It fires in only ${strongest.length} passage${strongest.length > 1 ? "s" : ""}` : "Strongest examples";
  const key = make("p", {}, make("small", {}, "Shading is the activation, and the number is that of the bold token. Tap a token, or use ← and →, for its value."));
  return [group(title, strongest), key, ...bands].flat();
}

function histogram({ histogram: counts, peak }) {
  const tallest = Math.log1p(Math.max(...counts)) || 1;
  const bars = counts.map((count) => make("div", { title: count + " tokens", style: `height: ${100 * Math.log1p(count) / tallest}%` }));
  const axis = box("spread", ["0", "height: log count", short(peak)].map((text) => make("small", {}, text)));
  return box("card", heading("Activations"), box("histogram", bars), axis);
}

function effects(detail) {
  const side = (name) =>
    box(name, heading(name), detail[name].map(([token, value]) => box("effect", chip(token, spelled(token)), span("soft", value.toFixed(1)))));
  const note = "The estimated change in the next token's logit, through the whole model, at the feature's largest activation. Among tokens in this text; ␣ is a space.";
  return box("card", box("pair", side("promotes"), side("suppresses")), make("small", {}, note));
}

function featurePage(feature, detail) {
  const nearest = detail.nearest.map(([number, cosine]) => row(numbered.get(String(number)), cosine.toFixed(2)));
  const share = feature.explained === null ? "" :
    `${Math.round(100 * feature.explained)}% of its held-out activation is on the title's tokens, or just before those after the arrow, which it promotes.`;
  return [
    make("p", {}, make("a", { href: "#feature-" + feature.number }, "Feature " + feature.number)),
    make("h1", {}, featureTitle(feature.title, feature.label)),
    make("p", { className: "soft" }, `Fires on ${feature.count.toLocaleString("en")} tokens (${rate(feature)}), up to ${short(feature.peak)}. ${share}`),
    box("columns", box("", examples(detail)), make("aside", {},
      effects(detail),
      histogram(detail),
      box("card nearest", heading("Nearest features"), nearest, make("small", {}, "The number is the cosine between their directions; 1 is the same.")),
      make("small", {}, "To name it: ", make("code", {}, `fewbits label RUN ${feature.number} "…"`)))),
  ];
}

function loaded(group) {
  Object.assign(details, group);
}

let openNumber;
function showPage() {
  const number = address().feature, feature = current();
  $("overview").hidden = number !== undefined;
  $("feature").hidden = number === undefined;
  if (number === openNumber) return;
  openNumber = number;
  if (number === undefined) return;
  const say = (text) => $("feature").replaceChildren(make("p", { role: "alert" }, text));
  if (!feature) return say(`This report has no page for feature ${number}. It covers ${features.length.toLocaleString("en")} features.`);
  if (listed.includes(feature)) moveCursor(listed.indexOf(feature), $("list").contains(document.activeElement));
  const src = `features/${Math.floor(feature.number / data.perFile)}.js`;
  const draw = () => {
    if (feature !== current()) return;
    if (!details[number]) return say(`${src} is missing or damaged. Keep the features folder, whole, beside this page.`);
    $("feature").replaceChildren(...featurePage(feature, details[number]));
    $("feature").scrollIntoView();
  };
  $("feature").replaceChildren();
  if (details[number]) draw();
  else loadScript(src, draw);
}

function show() {
  const before = listed;
  fillList();
  if (listed !== before && listed.includes(current())) moveCursor(listed.indexOf(current()), $("list").contains(document.activeElement));
  showPage();
  drawRows();
  for (const link of document.querySelectorAll("a.home")) link.href = hashFor({ feature: undefined });
}

function go(place) {
  if (!listed[place]) return;
  moveCursor(place, true);
  location.hash = hashFor({ feature: listed[place].number });
}

const KEYS = {
  r: () => go(Math.floor(Math.random() * listed.length)),
  j: () => go(listed.indexOf(current()) + 1),
  k: () => go(listed.indexOf(current()) - 1),
  "/": () => $("search").focus(),
};
addEventListener("keydown", (event) => {
  const action = event.target === $("search") ? { Enter: () => go(0), ArrowDown: () => moveCursor(0, true) }[event.key] : KEYS[event.key];
  if (event.ctrlKey || event.metaKey || event.altKey || !action) return;
  event.preventDefault();
  action();
});
addEventListener("resize", drawRows);
$("random").onclick = KEYS.r;
followAddress({ q: $("search"), sort: $("sort") }, show);
