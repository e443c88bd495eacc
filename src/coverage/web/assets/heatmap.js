// The heat map of subjects by windows. Opening a cell zooms in if its row has several subjects, or else shows its scope.

import { h, isNarrowViewport } from "./dom.js";
import {
  formatCount,
  formatDateTime,
  formatInteger,
  formatPercent,
  formatScopeName,
  formatShortDateTime,
  formatTimeOfDay,
} from "./format.js";
import { buildPageUrl, buildScopeId, buildScopeUrl, buildUpdatedUrl, getRoute, navigateTo } from "./router.js";

const COLOR_LEVELS = [
  { maxMissingShare: 0, label: "none" },
  { maxMissingShare: 0.02, label: "to 2%" },
  { maxMissingShare: 0.1, label: "10%" },
  { maxMissingShare: 0.3, label: "30%" },
  { maxMissingShare: 0.6, label: "60%" },
  { maxMissingShare: 1, label: "100%" },
];
const CELL_OFFSET_BY_KEY = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const USAGE_HINT = "Point at a cell, or use the arrow keys. Click or Enter opens it.";
const MIN_LABEL_HEIGHT_PX = 16;
const activeCellByContract = new Map(); // [rowIndex, columnIndex], which must outlive a re-render

/** Returns how many windows fit the viewport. */
export const getMaxWindowCount = () => (isNarrowViewport() ? 24 : 48);

/** Returns the CSS classes of a cell, joined by ".". */
function getCellClasses(row, columnIndex) {
  if (!row.scopes[columnIndex]) return "absent";
  if (row.unknown[columnIndex] === row.scopes[columnIndex]) return "no-denominator";
  const missingShare = row.missing[columnIndex] / (row.expected[columnIndex] || 1);
  const level = COLOR_LEVELS.findIndex(({ maxMissingShare }) => missingShare <= maxMissingShare);
  return `level-${level}${row.silent[columnIndex] ? ".has-silent" : ""}`;
}

function formatRowName(row, contractId, isRanked) {
  if (row.subjects === 1) return formatScopeName(row.first) || contractId;
  return isRanked ? `Rank ${row.offset + 1} to ${row.offset + row.subjects}` : `${formatScopeName(row.first)} …`;
}

function formatCellDescription(row, window, columnIndex, rowName) {
  const getCount = (field) => row[field][columnIndex];
  const [scopes, missing, expected, silent, unknown] = ["scopes", "missing", "expected", "silent", "unknown"].map(
    getCount,
  );
  const name = row.subjects > 1 ? `${rowName} (${formatCount(row.subjects, "subject")})` : rowName;
  const details = [
    !scopes && "no scope",
    scopes > unknown && `${formatInteger(missing)} of ${formatInteger(expected)} missing`,
    row.subjects > 1 && silent && `${formatInteger(silent)} wholly silent`,
    unknown && `${formatCount(unknown, "scope")} with no denominator`,
    window.stable < window.scopes && "not yet stable",
  ];
  return `${name}, ${formatShortDateTime(window.start)}: ${details.filter(Boolean).join(", ")}.`;
}

function renderTimeAxis(windows, rules) {
  const labelStride = Math.ceil(windows.length / (isNarrowViewport() ? 3 : 8));
  const isDayOrLonger = /d|w|mo/.test(rules.window);
  const formatLabel = isDayOrLonger ? (time) => formatDateTime(time).slice(0, 10) : formatTimeOfDay;
  const labels = windows.map(({ start }, columnIndex) => {
    const hasLabel = columnIndex % labelStride === 0 && columnIndex + labelStride / 2 <= windows.length;
    const columnSpan = Math.min(labelStride, windows.length - columnIndex);
    return (
      hasLabel && h("span", { style: { "grid-column": `${columnIndex + 1} / span ${columnSpan}` } }, formatLabel(start))
    );
  });
  return h(".heat-axis", labels);
}

/** Returns a bar chart of each window's missing share, and the label of its scale. */
function renderMissingShareBars(windows, contractId) {
  const getMissingShare = ({ missing, expected }) => missing / (expected || 1);
  const maxShare = Math.max(...windows.map(getMissingShare));
  const bars = windows.map((window) => {
    const title = `${formatShortDateTime(window.start)}: ${formatPercent(window.missing, window.expected)} missing`;
    const verdict = window.missing ? "incomplete" : null;
    const href = buildPageUrl("scopes", { contract: contractId, window: window.start, verdict });
    const height = window.missing ? `max(2px, ${(100 * getMissingShare(window)) / maxShare}%)` : "0";
    const bar = h(`i.${window.stable < window.scopes ? "unstable" : ""}`, { style: { height } });
    return h("a", { href, title, "aria-label": title, tabindex: -1 }, bar);
  });
  return [
    h(".heat-scale", maxShare ? `worst: ${formatPercent(maxShare, 1)}` : "none missing"),
    h(".heat-totals", bars),
  ];
}

const renderLegend = () =>
  h(
    ".legend",
    h("span", "Missing:"),
    COLOR_LEVELS.map(({ label }, level) => h("span", h(`i.cell.level-${level}`), label)),
    h("span", h("i.cell.level-1.has-silent"), "a subject sent nothing"),
    h("span", h("i.cell.no-denominator"), "no denominator"),
    h("span", h("i.cell.unstable"), "not yet stable"),
  );

/** Returns the interactive grid of cells. It writes the active cell's description to the element `readout`. */
function renderCellGrid(heatmap, history, rowNames, readout) {
  const { rows, windows, contract } = heatmap;
  const cells = rows.map((row) => windows.map((_, columnIndex) => h(`i.cell.${getCellClasses(row, columnIndex)}`)));

  function activateCell(rowIndex, columnIndex) {
    if (!cells[rowIndex]?.[columnIndex]) return;
    grid.querySelector(".active")?.classList.remove("active");
    cells[rowIndex][columnIndex].classList.add("active");
    readout.textContent = formatCellDescription(rows[rowIndex], windows[columnIndex], columnIndex, rowNames[rowIndex]);
    activeCellByContract.set(contract, [rowIndex, columnIndex]);
  }
  function openActiveCell() {
    const [rowIndex, columnIndex] = activeCellByContract.get(contract);
    const row = rows[rowIndex];
    if (row.subjects > 1) {
      const zoom = { offset: row.offset, count: row.subjects };
      navigateTo(
        getRoute().page === "contract" ? buildUpdatedUrl(zoom) : buildPageUrl("contract", { contract, ...zoom }),
      );
    } else if (row.scopes[columnIndex]) {
      navigateTo(buildScopeUrl(buildScopeId(history, contract, row.first, windows[columnIndex].start)));
    }
  }
  /** Returns whether the event's target is a cell. */
  function activateTargetCell({ target }) {
    const cellIndex = [...grid.children].indexOf(target);
    if (cellIndex >= 0) activateCell(Math.floor(cellIndex / windows.length), cellIndex % windows.length);
    return cellIndex >= 0;
  }
  function handleKeyDown(event) {
    const [rowIndex, columnIndex] = activeCellByContract.get(contract);
    const offset = CELL_OFFSET_BY_KEY[event.key];
    if (event.key === "Enter") openActiveCell();
    else if (offset) activateCell(rowIndex + offset[0], columnIndex + offset[1]);
    else return;
    event.preventDefault();
  }
  function handleFocus() {
    const [rowIndex, columnIndex] = activeCellByContract.get(contract) ?? [0, Infinity];
    activateCell(Math.min(rowIndex, rows.length - 1), Math.min(columnIndex, windows.length - 1));
  }

  const dimensions = `${formatCount(heatmap.subjects, "subject")} by ${formatCount(windows.length, "window")}`;
  const attributes = {
    tabindex: 0,
    role: "application",
    "aria-label": `Heat map of ${contract}: ${dimensions}`,
    onkeydown: handleKeyDown,
    onfocus: handleFocus,
    onpointermove: activateTargetCell,
    onclick: (event) => activateTargetCell(event) && openActiveCell(),
  };
  const grid = h(".heat-cells", attributes, cells);
  return grid;
}

/** `heatmap` is the response of `GET heatmap`, for the contract of `history` that has `rules`. */
export function renderHeatmap(heatmap, history, rules) {
  const { rows, windows, contract } = heatmap;
  const rowNames = rows.map((row) => formatRowName(row, contract, getRoute().order === "missing"));
  const readout = h("p.readout", { "aria-live": "polite" }, USAGE_HINT);
  const rowHeightPx = rows.length > 30 ? 8 : rows.length > 12 ? 16 : 22;
  const labelStride = Math.ceil(MIN_LABEL_HEIGHT_PX / rowHeightPx);
  const labelHeightPx = labelStride * (rowHeightPx + 1) - 1;
  const rowLabels = rowNames.map((name, rowIndex) => rowIndex % labelStride === 0 && h("span", { title: name }, name));
  const style = { "--windows": windows.length, "--row": `${rowHeightPx}px`, "--label": `${labelHeightPx}px` };
  // The cells encode only colour levels, so `updateChildren` needs these sums to detect a changed count.
  const sums = windows.map(({ missing, stable, observed }) => [missing, stable, observed]).join();
  const chart = h(
    ".heat",
    { style, "data-sums": sums },
    renderMissingShareBars(windows, contract),
    h(".heat-names", rowLabels),
    renderCellGrid(heatmap, history, rowNames, readout),
    h("span"),
    renderTimeAxis(windows, rules),
  );
  return [chart, readout, renderLegend()];
}
