const features = data.features.map(([number, count, peak, tokens]) => ({ number, count, peak, tokens }));
const numbered = Object.fromEntries(features.map((feature) => [feature.number, feature]));
const details = {};
const PAGE = 100;
let listed = [];

const rate = (feature) => Number((100 * feature.count / data.tokens).toPrecision(2)) + "%";
const current = () => numbered[/^#feature-(\d+)$/.exec(location.hash)?.[1]];

function row(feature, note = rate(feature)) {
  const tokens = feature.count ? chips(feature.tokens, 5) : span("chips soft", "never fires");
  const href = "#feature-" + feature.number;
  const link = make("a", { className: "row", href }, span("number", feature.number), tokens, span("soft", note));
  if (feature === current()) link.ariaCurrent = "page";
  return link;
}

const ORDERS = {
  number: (a, b) => a.number - b.number,
  common: (a, b) => b.count - a.count,
  rare: (a, b) => (a.count || 1e18) - (b.count || 1e18),
  strong: (a, b) => b.peak - a.peak,
  varied: (a, b) => b.tokens.length - a.tokens.length,
};

// Lower is better: whole tokens before parts of one, and a feature's main tokens before its lesser ones.
function match(feature, query) {
  if (/^#\d+$/.test(query)) return feature.number === Number(query.slice(1)) ? 0 : -1;
  feature.words ??= feature.tokens.map((token) => label(token).toLowerCase());
  const whole = feature.words.indexOf(query);
  if (whole >= 0) return whole;
  return feature.words.some((word) => word.includes(query)) ? 100 : -1;
}

function extendList() {
  const shown = $("list").childElementCount;
  $("list").append(...listed.slice(shown, shown + PAGE).map((feature) => row(feature)));
}

function showList() {
  const query = $("search").value.trim().toLowerCase().replaceAll("\\n", "↵");
  for (const feature of features) feature.match = query ? match(feature, query) : 0;
  const order = $("sort").value;
  listed = features.filter((feature) => feature.match >= 0);
  listed.sort((a, b) => (order === "number" && a.match - b.match) || ORDERS[order](a, b));
  $("found").textContent = listed.length.toLocaleString("en") + " found";
  $("list").replaceChildren();
  $("scroller").scrollTop = 0;
  extendList();
}

function passage({ tokens, activations, peak }, most) {
  const pieces = tokens.map((token, i) => {
    if (!activations[i]) return visible(token);
    const piece = make("span", { className: i === peak ? "peak" : "", title: short(activations[i]) }, visible(token));
    piece.style.background = `rgb(245 135 50 / ${0.08 + 0.62 * activations[i] / most})`;
    return piece;
  });
  return box("example", span("value", short(activations[peak])), make("div", { className: "passage", dir: "auto" }, pieces));
}

function examples({ strongest, weaker, peak, count }) {
  if (!count) return [heading("Examples"), box("card", "This feature never fires on this text.")];
  const group = (title, found) => found.length ? [heading(title), box("card examples", found.map((e) => passage(e, peak)))] : [];
  const edge = (band) => short(peak * band / (weaker.length + 1));
  const bands = weaker.map((found, band) => group(`Weaker: ${edge(band)} to ${edge(band + 1)}`, found)).reverse();
  const few = strongest.length < data.strongest;
  const title = few ? `It fires in only ${strongest.length} passage${strongest.length > 1 ? "s" : ""}` : "Strongest examples";
  return [group(title, strongest), ...bands].flat();
}

function histogram({ histogram: counts, peak }) {
  const tallest = Math.log1p(Math.max(...counts)) || 1;
  const bars = counts.map((count) => make("div", { title: count + " tokens", style: `height: ${100 * Math.log1p(count) / tallest}%` }));
  const axis = box("spread", ["0", "height: log count", short(peak)].map((text) => make("small", {}, text)));
  return box("card", heading("Activations"), box("histogram", bars), axis);
}

function effects(detail) {
  const side = (name) =>
    box(name, heading(name), detail[name].map(([token, value]) => box("effect", chip(token), span("soft", value.toFixed(1)))));
  const note = make("small", {}, "Direct effect on the next token's logit, among tokens in this text.");
  return box("card", box("pair", side("promotes"), side("suppresses")), note);
}

function showPage() {
  const feature = current();
  $("overview").hidden = Boolean(feature);
  $("feature").hidden = !feature;
  for (const link of $("list").children) link.ariaCurrent = link.hash === location.hash ? "page" : null;
  if (!feature) return;
  const detail = details[feature.number];
  if (!detail) {
    const src = `features/${Math.floor(feature.number / data.perFile)}.js`;
    const onerror = () => $("feature").replaceChildren(`${src} is missing. Keep the features folder beside this page.`);
    $("feature").replaceChildren();
    document.head.append(make("script", { src, onerror }));
    return;
  }
  const nearest = detail.nearest.map(([number, cosine]) => row(numbered[number], cosine.toFixed(2)));
  $("feature").replaceChildren(
    make("p", {}, make("a", { href: location.hash }, "Feature " + feature.number)),
    make("h1", {}, feature.count ? chips(feature.tokens, 5) : "Silent"),
    make("p", { className: "soft" }, `Fires on ${feature.count.toLocaleString("en")} tokens (${rate(feature)}), up to ${short(feature.peak)}.`),
    box("columns", box("", examples(detail)),
      make("aside", {}, histogram(detail), effects(detail), box("card nearest", heading("Nearest features"), nearest))),
  );
  scrollTo(0, 0);
}

function loaded(group) {
  Object.assign(details, group);
  if (current()?.number in group) showPage();
}

function go(place) {
  if (listed[place]) location.hash = "feature-" + listed[place].number;
}

const KEYS = {
  r: () => go(Math.floor(Math.random() * listed.length)),
  j: () => go(listed.indexOf(current()) + 1),
  k: () => go(listed.indexOf(current()) - 1),
  "/": () => $("search").focus(),
};
addEventListener("keydown", (event) => {
  if (event.target === $("search")) return event.key === "Enter" && go(0);
  if (event.ctrlKey || event.metaKey || event.altKey || !KEYS[event.key]) return;
  event.preventDefault();
  KEYS[event.key]();
});
addEventListener("hashchange", showPage);
$("search").oninput = $("sort").onchange = showList;
$("random").onclick = KEYS.r;
new IntersectionObserver(extendList, { root: $("scroller"), rootMargin: "600px" }).observe($("more"));
showList();
showPage();
