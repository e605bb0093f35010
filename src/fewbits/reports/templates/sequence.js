"use strict";
const reading = document.getElementById("reading");
let chosen = null;

function place() {
  if (!chosen) return;
  const box = chosen.getBoundingClientRect();
  reading.style.left = `${Math.max(4, Math.min(box.left, innerWidth - reading.offsetWidth - 4))}px`;
  reading.style.top = `${box.top - reading.offsetHeight - 6}px`;
}

function choose(span) {
  chosen?.classList.remove("chosen");
  chosen = span;
  reading.hidden = !span;
  if (!span) return;
  span.classList.add("chosen");
  reading.textContent = `${JSON.stringify(span.textContent)}: ${span.dataset.nats} nats`;
  place();
}

for (const type of ["mouseover", "click"]) {
  addEventListener(type, (event) => choose(event.target.closest("[data-nats]")));
}
addEventListener("scroll", place);
addEventListener("keydown", (event) => {
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (!step || event.altKey || !event.target.matches(".text")) return;
  const spans = [...event.target.querySelectorAll("[data-nats]")];
  choose(spans[spans.indexOf(chosen) + step] ?? spans[0] ?? null);
  event.preventDefault();
});
