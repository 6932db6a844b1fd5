const filters = [...document.querySelectorAll("nav select")];
const sections = [...document.querySelectorAll("section")];

// A section about all layers has no layer of its own, and passes that filter.
const passes = (section, { name, value }) => !value || (section.dataset[name] ?? value) === value;

document.querySelector("nav form").addEventListener("change", () => {
  for (const section of sections) {
    section.hidden = !filters.every((filter) => passes(section, filter));
  }
  document.getElementById("nothing").hidden = sections.some((section) => !section.hidden);
});

// The first click puts the best first. Rows without a value stay last either way.
function sortBy(header) {
  const before = header.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : header.dataset.better === "higher";
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const sign = descending ? -1 : 1;
  const compare = (...rows) => {
    const [a, b] = rows.map((row) => row.cells[header.cellIndex]);
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x === undefined) return sign * a.textContent.localeCompare(b.textContent);
    return (x === "") - (y === "") || sign * (x - y);
  };
  const body = header.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(compare));
}

for (const header of document.querySelectorAll("thead th")) {
  header.addEventListener("click", () => sortBy(header));
}
