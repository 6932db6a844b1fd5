// Showing the chosen methods in the figures, and saving a figure as it is shown.

function display(part, shown) {
  if (shown) part.removeAttribute("display");
  else part.setAttribute("display", "none");
}

function drawnAtFirst(sheet) {
  const lines = sheet.querySelector("[data-key-line]")?.querySelectorAll("g:not([data-optional])");
  return lines && [...lines].flatMap((line) => JSON.parse(line.dataset.methods));
}

// With no `chosen`, each figure has its own choice.
function drawMethods(sheet, chosen) {
  const anyChosen = (names) => chosen && JSON.parse(names).some((name) => chosen.includes(name));
  for (const part of sheet.querySelectorAll("[data-methods]")) {
    display(part, anyChosen(part.dataset.methods) ?? !("optional" in part.dataset));
  }
  for (const panel of sheet.querySelectorAll("[data-unless]")) {
    display(panel, !anyChosen(panel.dataset.unless));
  }
  for (const key of sheet.querySelectorAll("[data-key-line]")) closeUp(key);
}

function closeUp(key) {
  const lines = key.querySelectorAll("g:not([display])");
  const [top, step] = [Number(key.dataset.keyTop), Number(key.dataset.keyLine)];
  lines.forEach((line, place) => line.setAttribute("transform", `translate(0 ${top + step * place})`));
  const panel = key.ownerSVGElement;
  panel.setAttribute("height", top + step * lines.length);
  panel.viewBox.baseVal.height = top + step * lines.length;
}

// The panels in rows, as in the figure's own files, whatever the width of the screen.
function asShown(figure) {
  const create = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const set = (element, values) => Object.entries(values).forEach((v) => element.setAttribute(...v));
  const [whole, paper] = [create("svg"), create("rect")];
  whole.append(paper);
  let [x, y, width, height] = [0, 0, 0, 0];
  for (const panel of figure.querySelectorAll("svg:not([display])")) {
    const size = panel.viewBox.baseVal;
    if (x && x + size.width > figure.dataset.room) [x, y] = [0, height];
    set(whole.appendChild(panel.cloneNode(true)), { x, y });
    x += size.width;
    [width, height] = [Math.max(width, x), Math.max(height, y + size.height)];
  }
  for (const hidden of whole.querySelectorAll("[display]")) hidden.remove();
  set(whole, { width, height });
  set(paper, { width, height, fill: "white" });
  return new Blob([new XMLSerializer().serializeToString(whole)], { type: "image/svg+xml" });
}

async function asPng(drawing, scale = 3) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(drawing) });
  await image.decode();
  const canvas = document.createElement("canvas");
  [canvas.width, canvas.height] = [scale * image.width, scale * image.height];
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return new Promise((done) => canvas.toBlob(done));
}

async function saveFigure(figure, kind) {
  const file = kind === "png" ? await asPng(asShown(figure)) : asShown(figure);
  const link = { href: URL.createObjectURL(file), download: `${figure.dataset.name}.${kind}` };
  Object.assign(document.createElement("a"), link).click();
}

function sayMissing(image) {
  const sentence = "This picture's file is missing. It belongs in the figures folder beside this page.";
  image.closest("a")?.replaceWith(make("p", sentence, "absent"));
}
