// The step chart of a scope's revisions, with its deadline and the time at which stable is due.

import { createSvg } from "./dom.js";
import { formatDateTime, formatInteger, formatTimeOfDay } from "./format.js";
import { buildScopeUrl } from "./router.js";

const CHART_HEIGHT_PX = 190;
const PLOT_TOP_PX = 62;
const PLOT_BOTTOM_PX = 140;
const AXIS_Y_PX = PLOT_BOTTOM_PX + 18;
const LABEL_WIDTH_PX = 46;
const MAX_CHART_WIDTH_PX = 1150;
const MAX_MARKERS = 60; // with more points, only the labelled ones and the selected one have a marker
const DAY_MS = 86_400_000;

function renderMarkerShape(status, isComplete) {
  const shapeRenderers = {
    stable: () => createSvg("rect", { x: -6, y: -6, width: 12, height: 12, rx: 1 }),
    corrected: () => createSvg("path", { d: "M0-7 7 0 0 7-7 0Z" }),
  };
  const shape = shapeRenderers[status]?.() ?? createSvg("circle", { r: 6 });
  shape.setAttribute("class", `mark ${status} ${isComplete ? "complete" : ""}`);
  return shape;
}

/**
 * Returns the scales that fit `points`, the timestamps `guideTimes` and `expectedCount`. A horizontal position is a
 * percentage of the chart's width, and a vertical one is in pixels.
 */
function createScales(points, guideTimes, expectedCount) {
  const times = [...points.map((point) => point.known_at), ...guideTimes].map(Date.parse);
  const minTime = Math.min(...times);
  const timeRangeMs = Math.max(...times) - minTime;
  const counts = points.map((point) => Number(point.observed));
  const minCount = Math.min(...counts);
  const countRange = Math.max(...counts, Number(expectedCount ?? 0)) - minCount;
  const spansDays = timeRangeMs > DAY_MS;
  const getXPercent = (time) => (timeRangeMs ? 7 + (86 * (Date.parse(time) - minTime)) / timeRangeMs : 50);
  const plotHeightPx = PLOT_BOTTOM_PX - PLOT_TOP_PX;
  return {
    getXPercent,
    getX: (time) => `${getXPercent(time)}%`,
    getY: (count) => (countRange ? PLOT_BOTTOM_PX - (plotHeightPx * (count - minCount)) / countRange : PLOT_TOP_PX),
    formatTime: spansDays ? (time) => formatDateTime(time).slice(5, 16) : formatTimeOfDay,
    labelWidthPercent: (100 * LABEL_WIDTH_PX * (spansDays ? 2 : 1.25)) / Math.min(innerWidth - 60, MAX_CHART_WIDTH_PX),
  };
}

/** Returns a set of `points` whose labels do not overlap. Later points take priority. */
function selectLabelledPoints(points, { getXPercent, labelWidthPercent }) {
  const labelledPoints = new Set();
  let nextLabelPercent = Infinity;
  for (const point of points.toReversed()) {
    const xPercent = getXPercent(point.known_at);
    if (nextLabelPercent - xPercent < labelWidthPercent) continue;
    labelledPoints.add(point);
    nextLabelPercent = xPercent;
  }
  return labelledPoints;
}

/** Returns a vertical line for each `[name, time]` of `guides`. With `staggerLabels`, each label has its own row. */
function renderGuides(guides, staggerLabels, { getX, getXPercent, formatTime }) {
  return guides.map(([name, time], index) => {
    const isLabelLeft = staggerLabels ? getXPercent(time) > 50 : index > 0;
    const labelAttributes = {
      x: getX(time),
      dx: isLabelLeft ? -6 : 6,
      y: staggerLabels ? 14 + 15 * index : 14,
      "text-anchor": isLabelLeft ? "end" : "start",
    };
    return [
      createSvg("line.guide", { x1: getX(time), x2: getX(time), y1: 2, y2: AXIS_Y_PX }),
      createSvg("text.guide-label", labelAttributes, `${name} ${formatTime(time)}`),
    ];
  });
}

function renderStepLine(points, { getX, getY }) {
  return points.slice(1).map((point, index) => {
    const previous = points[index];
    const [x, previousY] = [getX(point.known_at), getY(previous.observed)];
    return [
      createSvg("line.step", { x1: getX(previous.known_at), x2: x, y1: previousY, y2: previousY }),
      createSvg("line.step", { x1: x, x2: x, y1: previousY, y2: getY(point.observed) }),
    ];
  });
}

function renderMarker(point, { isSelected, hasLabel }, { getX, getY, formatTime }) {
  const description = `${formatDateTime(point.known_at)}. ${point.statement}`;
  const x = getX(point.known_at);
  const countClass = point.superseded_by ? "superseded" : "";
  return createSvg(
    "a",
    { href: buildScopeUrl(point.scope, point.revision || null), "aria-label": description, tabindex: -1 },
    createSvg("title", description),
    createSvg(
      "svg",
      { x, y: getY(point.observed) },
      isSelected && createSvg("circle.selected", { r: 11 }),
      renderMarkerShape(point.status, point.verdict === "complete"),
      hasLabel && createSvg(`text.amount.${countClass}`, { y: -14 }, formatInteger(point.observed)),
    ),
    hasLabel && createSvg("text.tick", { x, y: AXIS_Y_PX + 18 }, formatTime(point.known_at)),
  );
}

function renderExpectedLine(expectedCount, { getY }) {
  const y = getY(expectedCount);
  return [
    createSvg("line.expected", { x1: 0, x2: "100%", y1: y, y2: y }),
    createSvg("text.guide-label", { x: 0, y: y + 15 }, `of ${formatInteger(expectedCount)}`),
  ];
}

/** `selected` is the revision, or the open scope, that the page shows. */
export function renderTimeline(revisions, selected) {
  const points = revisions.length ? revisions : [selected];
  const guides = Object.entries({ Deadline: selected.deadline, Stable: selected.stable_due }).filter(
    ([, time]) => time,
  );
  const guideTimes = guides.map(([, time]) => time);
  const scales = createScales(points, guideTimes, selected.expected);
  const labelledPoints = selectLabelledPoints(points, scales);
  const markers = points.map((point) => {
    const isSelected = point.id === selected.id;
    const hasLabel = labelledPoints.has(point);
    const isVisible = points.length <= MAX_MARKERS || hasLabel || isSelected;
    return isVisible && renderMarker(point, { isSelected, hasLabel }, scales);
  });
  const hasBothGuides = guides.length > 1;
  const latenessPercent = scales.getXPercent(selected.stable_due) - scales.getXPercent(selected.deadline);
  const latenessInterval = { x: scales.getX(selected.deadline), width: `${latenessPercent}%`, y: 0, height: AXIS_Y_PX };
  return createSvg(
    "svg.timeline",
    { width: "100%", height: CHART_HEIGHT_PX, role: "img", "aria-label": "What each revision observed, over time" },
    hasBothGuides && createSvg("rect.lateness-interval", latenessInterval),
    createSvg("line.axis", { x1: 0, x2: "100%", y1: AXIS_Y_PX, y2: AXIS_Y_PX }),
    selected.expected != null && renderExpectedLine(selected.expected, scales),
    renderGuides(guides, hasBothGuides && latenessPercent < 5 * scales.labelWidthPercent, scales),
    renderStepLine(points, scales),
    markers,
  );
}
