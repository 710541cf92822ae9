// The heat map's colours: blue below zero, orange above, and two of their own for NaN and infinity.
import { isDark } from "../lib/theme.js";
import { clamp } from "./region.js";

/** @typedef {number[]} Rgb */
/** @typedef {{low: number, high: number}} Scale */

export const NAN_COLOUR = [255, 0, 200];
export const INF_COLOUR = [0, 200, 90];

const LIGHT = [
  [20, 62, 135],
  [96, 156, 214],
  [247, 246, 243],
  [238, 156, 84],
  [150, 52, 10],
];
const DARK = [
  [160, 208, 255],
  [48, 110, 184],
  [22, 25, 31],
  [184, 98, 36],
  [255, 208, 140],
];
const SHADES = 255;
const OUTLIERS = 0.005;
const MOST_SORTED = 20000;

/** @param {Rgb} colour */
export const css = (colour) => `rgb(${colour.join(",")})`;

/**
 * The range to spread the colours over. A few outliers are left out, or they would wash out the
 * rest.
 * @param {import("./source.js").Values} values
 * @returns {Scale}
 */
export function scaleOf(values) {
  const step = Math.ceil(values.length / MOST_SORTED) | 1;
  const finite = [];
  for (let i = 0; i < values.length; i += step)
    if (Number.isFinite(Number(values[i]))) finite.push(Number(values[i]));
  const sorted = Float64Array.from(finite).sort();
  const without = (/** @type {number} */ n) => [sorted[n] ?? 0, sorted[sorted.length - 1 - n] ?? 0];
  let [low, high] = without(Math.floor(sorted.length * OUTLIERS));
  if (low === high) [low, high] = without(0);
  const reach = Math.max(-low, high);
  return low < 0 && high > 0 ? { low: -reach, high: reach } : { low, high };
}

/**
 * From -1 to 1. A scale of one sign spreads over that sign's half of the colours.
 * @param {number} value
 * @param {Scale} scale
 */
function strength(value, { low, high }) {
  if (value < 0 && low >= 0) return -1;
  if (value > 0 && high <= 0) return 1;
  if (low === high) return Math.sign(value) / 2;
  // In halves, since the widest f64 range would overflow.
  const fraction = (clamp(value, low, high) / 2 - low / 2) / (high / 2 - low / 2) || 0;
  const [from, to] = [low < 0 ? -1 : 0, high > 0 ? 1 : 0];
  return from + (to - from) * fraction;
}

/** @param {Scale} scale @returns {(value: number) => Rgb} */
export function colourer(scale) {
  const stops = isDark() ? DARK : LIGHT;
  const shades = Array.from({ length: SHADES }, (_, i) => {
    const at = (i / (SHADES - 1)) * (stops.length - 1);
    const stop = Math.min(stops.length - 2, Math.floor(at));
    return stops[stop].map((from, channel) =>
      Math.round(from + (stops[stop + 1][channel] - from) * (at - stop)),
    );
  });
  return (value) => {
    if (!Number.isFinite(value)) return Number.isNaN(value) ? NAN_COLOUR : INF_COLOUR;
    return shades[Math.round(((1 + strength(value, scale)) / 2) * (SHADES - 1))];
  };
}
