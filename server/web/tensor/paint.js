// Draws a sample on a canvas.
import { figure } from "../lib/format.js";
import { colourer, css } from "./colours.js";

/** @typedef {import("./source.js").Sample} Sample */

/** The smallest cell, in pixels, that has room for its value. */
export const LEGIBLE = { width: 62, height: 26 };
const MOST_RINGS = 300;

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Sample} sample
 * @param {(value: number) => number[]} colourOf
 */
function paintCells(context, { rows, columns, values }, colourOf) {
  const image = new ImageData(columns, rows);
  image.data.fill(255);
  for (let i = 0; i < values.length; i++) image.data.set(colourOf(Number(values[i])), 4 * i);
  const cells = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  cells.getContext("2d")?.putImageData(image, 0, 0);
  const { width, height } = context.canvas;
  context.imageSmoothingEnabled = false;
  context.drawImage(cells, 0, 0, width, height);
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Sample} sample
 * @param {import("./colours.js").Scale} scale
 */
export function paint(canvas, sample, scale) {
  const { clientWidth, clientHeight } = canvas;
  const context = canvas.getContext("2d");
  if (!context || !clientWidth) return;
  canvas.width = Math.round(clientWidth * devicePixelRatio);
  canvas.height = Math.round(clientHeight * devicePixelRatio);
  const colourOf = colourer(scale);
  paintCells(context, sample, colourOf);

  context.scale(devicePixelRatio, devicePixelRatio);
  const { rows, columns, values } = sample;
  const [width, height] = [clientWidth / columns, clientHeight / rows];
  const centre = (/** @type {number} */ i) => [
    ((i % columns) + 0.5) * width,
    (Math.floor(i / columns) + 0.5) * height,
  ];

  if (width >= LEGIBLE.width - 8 && height >= LEGIBLE.height - 10) {
    context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    context.textAlign = "center";
    context.textBaseline = "middle";
    for (let i = 0; i < values.length; i++) {
      const [red, green, blue] = colourOf(Number(values[i]));
      const [x, y] = centre(i);
      context.fillStyle = 0.3 * red + 0.59 * green + 0.11 * blue > 135 ? "#111" : "#fff";
      context.fillText(figure(Number(values[i]), width < 90 ? 3 : 5), x, y, width - 4);
    }
  } else if (Math.min(width, height) < 8) {
    // One small cell is easy to miss, whatever its colour. Many are not.
    const odd = [];
    for (let i = 0; i < values.length && odd.length <= MOST_RINGS; i++)
      if (!Number.isFinite(Number(values[i]))) odd.push(i);
    context.lineWidth = 2;
    for (const i of odd.length > MOST_RINGS ? [] : odd) {
      const [x, y] = centre(i);
      context.strokeStyle = css(colourOf(Number(values[i])));
      context.beginPath();
      context.arc(x, y, 6, 0, 2 * Math.PI);
      context.stroke();
    }
  }
}
