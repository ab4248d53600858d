"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

// Strings become text nodes, so nothing in the data is ever read as markup.
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const faint = (...children) => html("span", { class: "faint" }, children);

function table(headings, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, headings && row("th", headings), rows.map((cells) => row("td", cells)));
}

function heading(command, title) {
  document.title = `${title} · ${command}`;
  return html("h1", {}, html("small", {}, command), title);
}
