// Adds filters to long tables and a readout to the charts. The page can be read without them.
"use strict";

const LEAST_FILTERED = 21;
const MOST_ROWS = 300; // laying out thousands of rows at every key would make typing lag

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function addFilter(table) {
  const rows = [...table.tBodies[0].rows];
  const input = element("input", { type: "search", placeholder: `Filter the ${table.dataset.noun}` });
  input.ariaLabel = input.placeholder;
  const tally = element("span", {});
  const more = element("button", { textContent: "Show the rest" });
  let texts;

  function show(most) {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length) {
      texts ??= rows.map((row) => [...row.cells].map((c) => c.textContent).join(" ").toLowerCase());
    }
    let found = 0;
    rows.forEach((row, index) => {
      row.hidden = !(words.every((word) => texts[index].includes(word)) && ++found <= most);
    });
    tally.textContent = found > most ? `the first ${most} of ${found} ` : `${found} of ${rows.length}`;
    more.hidden = found <= most;
  }

  input.addEventListener("input", () => show(MOST_ROWS));
  more.addEventListener("click", () => show(Infinity));
  table.parentElement.before(element("div", { className: "filter note" }, input, tally, more));
  show(MOST_ROWS);
}

function addReadout(figure, table) {
  const rows = [...table.tBodies[0].rows];
  const headings = [...table.tHead.rows[0].cells].map((cell) => cell.textContent);
  const ranked = headings.indexOf(figure.dataset.rank);
  const left = Number(figure.dataset.left);
  const width = 1 - left - Number(figure.dataset.right);
  const chart = figure.querySelector(".chart");
  const cursor = element("div", { className: "cursor", hidden: true });
  const caption = element("figcaption", {}, "Point at a tensor to see its name. After a click, the arrow keys move between tensors.");
  caption.ariaLive = "polite";
  chart.append(cursor);
  figure.append(caption);
  let current = -1;

  const within = (index) => Math.max(0, Math.min(rows.length - 1, Math.floor(index)));
  const rank = (index) => Number(rows[index].cells[ranked].textContent.replace("inf", "Infinity"));

  function select(index) {
    current = within(index);
    cursor.hidden = false;
    cursor.style.left = `${100 * (left + (width * (current + 0.5)) / rows.length)}%`;
    const fact = (cell, i) => element("span", {}, `${headings[i]} `, element("b", {}, cell.textContent), " ");
    caption.replaceChildren(...[...rows[current].cells].map(fact));
  }

  // Where several tensors lie under the pointer, the worst is the one that the chart shows.
  chart.addEventListener("pointermove", (event) => {
    const box = chart.getBoundingClientRect();
    const at = (x) => within((((x - box.left) / box.width - left) / width) * rows.length);
    let worst = at(event.clientX);
    for (let index = at(event.clientX - 2); index <= at(event.clientX + 2); index++) {
      if (rank(index) > rank(worst)) worst = index;
    }
    select(worst);
  });
  figure.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) {
      event.preventDefault();
      select(current + step);
    }
  });
}

for (const table of document.querySelectorAll("table")) {
  if (table.tBodies[0].rows.length >= LEAST_FILTERED) addFilter(table);
}
for (const figure of document.querySelectorAll("figure[data-rank]")) {
  addReadout(figure, document.getElementById("tensor-table"));
}
