// data.nodes: the tokens and logits, then features and errors by influence, then nodes that only have names.
// data.links: [target, source, signed influence], the most influential first.
const { nodes, links } = data;
const LABELLED = 60, LINKS_PER_NODE = 1.5, LEADING = 8;
const ofKind = (kind) => nodes.filter((node) => node.kind === kind);
const tokens = ofKind("token"), logits = ofKind("logit"), answer = logits[0];
const nEnds = tokens.length + logits.length, nListed = nEnds + data.covered.length;
const percent = (share) => `${Number((100 * share).toPrecision(2))} %`;
nodes.forEach((node, index) => {
  node.index = index;
  node.key = [node.kind, node.layer + 1, node.position, node.feature + 1].join("-");
});
let count, chosen, shown;

function nameOf(node) {
  if (node.kind === "token") return node.position ? label(node.label) : "start";
  if (node.kind === "logit") return `${spelled(node.label)} ${percent(node.activation)}`;
  return visible(node.label) || `#${node.feature}`;
}

function placeOf({ kind, layer, position, feature }) {
  if (kind === "logit") return "a likely next token";
  if (kind === "token") return `token ${position} of the prompt`;
  return `layer ${layer}${kind === "feature" ? ` #${feature}` : ""}, at “${nameOf(tokens[position])}”`;
}

const without = (node) => percent(Math.min(1, answer.activation * Math.exp(-node.measured)));
const cell = (text) => make("td", {}, text);
function row(node, ...values) {
  const name = make("bdi", {}, nameOf(node));
  const link = node.index < nListed ? make("button", { onclick: () => choose(node) }, name) : name;
  return make("tr", {}, make("td", {}, link, make("small", {}, placeOf(node))), values.map(cell));
}
const table = (headings, rows) => make("table", {}, make("tr", {}, headings.map((text) => make("th", {}, text))), rows);

// The graph

function button(node) {
  const element = make("button", { className: `node ${node.kind}`, tabIndex: -1 }, span("", nameOf(node)));
  element.title = element.ariaLabel = `${nameOf(node)}: ${placeOf(node)}`;
  element.classList.toggle("likeliest", node === answer);
  element.style.setProperty("--strength", `${Math.min(100, 100 * Math.sqrt(node.influence / nodes[nEnds]?.influence))}%`);
  element.onclick = () => choose(node === chosen ? undefined : node);
  element.onkeydown = (event) => move(node, event);
  element.onfocus = () => shown.forEach((other) => (other.element.tabIndex = other === node ? 0 : -1));
  return (node.element = element);
}

function layOut() {
  shown = nodes.filter((node) => node.index < nEnds + count || node === chosen);
  const rows = [box("layer", "next"), box("cell answers", logits.toReversed().map(button))];
  rows[1].style.gridColumn = "2 / -1";
  const byPlace = Map.groupBy(shown, (node) => `${node.layer}-${node.position}`);
  for (let layer = answer.layer - 1; layer >= -1; layer--) {
    const at = (_, position) => box("cell", box("group", (byPlace.get(`${layer}-${position}`) ?? []).map(button)));
    rows.push(box("layer", layer < 0 ? "prompt" : `layer ${layer}`), ...tokens.map(at));
  }
  $("grid").style.gridTemplateColumns = `max-content repeat(${tokens.length}, auto)`;
  $("grid").classList.toggle("dense", count > LABELLED);
  $("grid").replaceChildren(...rows);
  (chosen ?? answer).element.tabIndex = 0;
  $("pruning").value = count;
  $("shown").textContent = `${count} features and errors, with ${percent(data.covered[count - 1] ?? 0)} of the influence`;
}

// The strongest links among the nodes that are shown, and each feature's or error's strongest on either side.
function linksToDraw() {
  const isShown = new Set(shown.map((node) => node.index)), fed = new Set(), feeding = new Set();
  const among = links.filter(([target, source]) => isShown.has(target) && isShown.has(source));
  return among.filter(([target, source], rank) => {
    const isFirst = (target >= nEnds && !fed.has(target)) || (source >= nEnds && !feeding.has(source));
    fed.add(target);
    feeding.add(source);
    return isFirst || rank < LINKS_PER_NODE * (count + 4) || [target, source].includes(chosen?.index);
  });
}

function drawLinks() {
  const frame = $("canvas").getBoundingClientRect(), chosenLinks = linksToDraw();
  const paths = chosenLinks.map(([target, source, influence]) => {
    const [from, to] = [source, target].map((index) => nodes[index].element.getBoundingClientRect());
    const [x0, x1] = [from, to].map((rectangle) => rectangle.left + rectangle.width / 2 - frame.left);
    const y0 = from.top - frame.top, y1 = to.bottom - frame.top, middle = (y0 + y1) / 2;
    const path = document.createElementNS($("links").namespaceURI, "path");
    path.setAttribute("d", `M${x0},${y0} C${x0},${middle} ${x1},${middle} ${x1},${y1}`);
    path.setAttribute("stroke-width", 0.5 + 4 * Math.sqrt(Math.abs(influence / chosenLinks[0][2])));
    path.classList.toggle("lowers", influence < 0);
    path.classList.toggle("touching", [target, source].includes(chosen?.index));
    return path;
  });
  $("links").classList.toggle("focused", Boolean(chosen));
  $("links").replaceChildren(...paths);
  shown.forEach((node) => (node.element.ariaPressed = node === chosen));
}

// An arrow key goes to the nearest node on that side, preferring those in line.
function move(node, event) {
  const [dx, dy] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (dx === undefined || event.altKey) return;
  event.preventDefault();
  const centre = ({ element }) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return [x + width / 2, y + height / 2];
  };
  const [x, y] = centre(node);
  const distance = (other) => {
    const [otherX, otherY] = centre(other), ahead = (otherX - x) * dx + (otherY - y) * dy;
    return ahead > 2 ? ahead + 3 * Math.abs((otherX - x) * dy + (otherY - y) * dx) : Infinity;
  };
  shown.reduce((best, other) => (distance(other) < distance(best) ? other : best), node).element.focus();
}

// The chosen node

const measured = nodes.filter((node) => node.measured !== null);

function overview() {
  const invitation = make("p", {}, "Choose a node to see its inputs, outputs and examples.");
  if (!measured.length) return [invitation];
  const leading = measured.toSorted((a, b) => b.measured - a.measured).slice(0, LEADING);
  return [
    invitation,
    heading("What the answer needs most"),
    make("p", { className: "soft" }, `In the real model, “${spelled(answer.label)}” is ${percent(answer.activation)} likely. With one node taken away:`),
    table(["Node", "Influence", "Without it"], leading.map((node) => row(node, percent(node.influence), without(node)))),
  ];
}

function figuresOf(node, page) {
  const figures = [];
  if (node.kind === "feature") figures.push(["Activation", short(node.activation) + (page ? `, of at most ${short(page.peak)}` : "")]);
  if (node.kind !== "logit") figures.push(["Influence in the graph", percent(node.influence)]);
  if (node.measured !== null) {
    figures.push([`Measured: “${spelled(answer.label)}” without it`, `${percent(answer.activation)} → ${without(node)}`]);
    figures.push(["Measured change, KL", `${short(node.divergence)} nats`]);
  } else if (node.index >= nEnds) figures.push(["Effect in the real model", "not measured"]);
  if (node.inputs.length) figures.push(["Inputs that are error", percent(node.fromErrors)]);
  return make("table", {}, figures.map((pair) => make("tr", {}, pair.map(cell))));
}

function details(node) {
  const page = node.kind === "feature" && data.features[`${node.layer}-${node.feature}`];
  const signed = ([index, weight]) => row(nodes[index], (weight > 0 ? "+" : "−") + short(Math.abs(weight)));
  const edges = (title, meaning, list) => (list.length ? [heading(title), table(["Node", meaning], list.map(signed))] : []);
  const examples = page ? page.examples.map((example) => passage(example, page.peak)) : [];
  return [
    make("header", {}, make("h3", { dir: "auto" }, nameOf(node)), make("button", { onclick: closeDetails }, "Close")),
    make("p", { className: "soft" }, placeOf(node), node.kind === "error" ? ": the part of the MLP's output that its transcoder misses" : ""),
    figuresOf(node, page),
    page?.promotes?.length ? [heading("Promotes"), box("promotes", page.promotes.flatMap((token) => [chip(token, spelled(token)), " "]))] : [],
    examples.length ? [heading("Strongest examples"), ...examples] : [],
    page === null ? make("p", { className: "soft" }, "Its run has no page for this feature, so there are no examples.") : [],
    edges("Strongest inputs", "Adds here", node.inputs),
    edges("Most influential outputs", "Adds there", node.outputs),
  ].flat();
}

// State lives in the address, so that Back and a reload keep it.

function remember(isNewPlace) {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  const state = new URLSearchParams({ nodes: count, ...(chosen && { node: chosen.key }) });
  history[isNewPlace ? "pushState" : "replaceState"](null, "", `#${state}`);
}

function show() {
  layOut();
  $("details").replaceChildren(...(chosen ? details(chosen) : overview()));
  $("details").classList.toggle("open", Boolean(chosen));
  $("details").scrollTop = 0;
  drawLinks();
}

function choose(node, focused = node ?? chosen) {
  chosen = node;
  remember(true);
  show();
  const { element } = shown.includes(focused) ? focused : answer;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest", inline: "nearest" });
}
const closeDetails = () => choose(undefined);

function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  count = Math.min(Math.max(1, parseInt(state.get("nodes")) || data.firstShown), data.covered.length);
  chosen = nodes.slice(0, nListed).find((node) => node.key === state.get("node"));
  show();
}

$("pruning").oninput = () => {
  count = Number($("pruning").value);
  layOut();
  drawLinks();
};
$("pruning").onchange = () => remember(false);
$("measured")?.append(...measured.map((node) => row(node, percent(node.influence), without(node), short(node.divergence))));
addEventListener("keydown", (event) => event.key === "Escape" && chosen && closeDetails());
addEventListener("popstate", restore);
restore();
new ResizeObserver(drawLinks).observe($("canvas"));
$("scroller").scrollLeft = $("scroller").scrollWidth; // the answer is at the end
document.querySelector("h1").scrollTop = document.querySelector("h1").scrollHeight;
