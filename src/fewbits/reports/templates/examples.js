// What a feature is called: its label, if it has one, and then the tokens that it fires on and those that it promotes.
function featureTitle([fires, promotes], text) {
  const promoted = promotes.length ? [span("arrow", "→"), span("promoted", chips(promotes, promotes.length))] : [];
  return span("chips", text ? span("label", text) : "", fires.length ? chips(fires, fires.length) : span("soft", "never fires"), promoted);
}

// An example of a feature whose largest activation is `most`. A tap or the arrow keys read out a token's value.
function passage({ tokens, activations, peak, source }, most) {
  const readout = make("output", {});
  let place = null;
  function read(next) {
    pieces[place]?.classList.remove("read");
    place = Math.max(0, Math.min(next, tokens.length - 1));
    pieces[place].classList.add("read");
    readout.textContent = `“${visible(tokens[place])}”: ${short(activations[place])}`;
  }
  const pieces = tokens.map((token, i) => {
    const piece = make("span", { className: i === peak ? "peak" : "", onclick: () => read(i) }, visible(token));
    if (activations[i]) {
      piece.title = short(activations[i]);
      piece.style.setProperty("--strength", `${12 + 88 * Math.min(1, activations[i] / most)}%`);
    }
    return piece;
  });
  const onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) read(place === null ? peak : place + step);
  };
  const text = make("div", { className: "passage", dir: "auto", tabIndex: 0, onkeydown }, pieces);
  return box("example", span("value", short(activations[peak])), text, make("footer", {}, make("bdi", {}, source?.text ?? ""), readout));
}
