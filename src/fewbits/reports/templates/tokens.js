"use strict";
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

// Users' text only ever enters the page as text nodes.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat());
  return node;
}
const box = (className, ...children) => make("div", { className }, ...children);
const span = (className, ...children) => make("span", { className }, ...children);
const heading = (text) => make("h2", {}, text);
const short = (value) => String(Number(value.toPrecision(3)));
const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥");
const label = (token) => visible(token).trim() || "␣".repeat(Math.min(token.length, 4)) || "∅";
// For a next token, where " left" and "left" are different answers.
const spelled = (token) => (token.trim() ? visible(token).replace(/^ +| +$/g, (spaces) => "␣".repeat(spaces.length)) : label(token));
const chip = (token, text = label(token)) => make("span", { className: "chip", title: JSON.stringify(token) }, text);
const chips = (tokens, most) =>
  span("chips", tokens.filter((token, i) => tokens.findIndex((t) => label(t) === label(token)) === i).slice(0, most).map((token) => chip(token)));
