/** Bar charts. Each series is one path, so that a chart is cheap to draw again. */

import { h, svg } from "./dom.js";
import { sum } from "./format.js";

/** @import { Child } from "./dom.js" */

const BAR_WIDTH = 0.78;

/**
 * Stacked bars. The series have a value for each bar, and the first is at the bottom.
 * @param {object} chart
 * @param {{kind: string, values: number[]}[]} chart.series
 * @param {number} chart.slots There is room for this many bars.
 * @param {string} chart.description
 * @param {[string, string]} chart.ends The labels below its two ends.
 * @param {number} [chart.line] A dashed line marks this value.
 */
export function bars({ series, slots, description, ends, line }) {
  const totals = series[0].values.map((_, bar) => sum(series.map(({ values }) => values[bar])));
  const top = roundedUp(Math.max(2, ...totals));
  const reached = totals.map(() => 0);
  const paths = series.map(({ kind, values }) => {
    const boxes = values.map((value, bar) => {
      reached[bar] += value;
      return value ? `M${bar} ${top - reached[bar]}h${BAR_WIDTH}v${value}h${-BAR_WIDTH}z` : "";
    });
    return svg("path", { class: `series ${kind}`, d: boxes.join("") });
  });
  const frame = { viewBox: `0 0 ${slots} ${top}`, preserveAspectRatio: "none", role: "img", "aria-label": description };
  const marked = line !== undefined && svg("path", { class: "line", d: `M0 ${top - line}H${slots}` });
  return h(
    "div",
    { class: "chart" },
    h("div", { class: "scale", "aria-hidden": "true" }, h("span", {}, String(top)), h("span", {}, "0")),
    svg("svg", frame, ...paths, marked),
    h("div", { class: "ends" }, ...ends.map((label) => h("span", {}, label))),
  );
}

/** @param {number} value */
function roundedUp(value) {
  const step = value <= 20 ? 2 : 10 ** Math.floor(Math.log10(value) - 0.3);
  return step * Math.ceil(value / step);
}

/**
 * A few bars from 0 to 1, each with its labels.
 * @param {{share: number, above: string, below: string, title: string}[]} items
 */
export function columns(items) {
  const shown = items.map(({ share, above, below, title }) => {
    const bar = h("span", { class: "column" }, h("span", {}, above));
    bar.style.height = `${100 * share}%`;
    return h("div", { role: "img", title, "aria-label": title }, h("span", { class: "track" }, bar), below);
  });
  return h("div", { class: "columns" }, ...shown);
}

/** @param {string} title @param {string} note @param {Child} chart */
export function figure(title, note, chart) {
  return h("figure", {}, h("figcaption", {}, h("b", {}, title), h("span", {}, note)), chart);
}
