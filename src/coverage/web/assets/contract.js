// The page of one contract: its heat map, its roll-ups and its advice.

import { renderAdviceCard } from "./advice.js";
import { ApiError, fetchJson } from "./api.js";
import {
  renderButtonLink,
  renderCard,
  renderEmptyState,
  renderHeading,
  renderLink,
  renderMeter,
  renderPager,
  renderSelect,
  renderTable,
  renderTextInput,
  renderTime,
} from "./components.js";
import { h } from "./dom.js";
import { formatInteger, formatPercent, formatShortDateTime } from "./format.js";
import { getMaxWindowCount, renderHeatmap } from "./heatmap.js";
import { formatContractRules, renderWindowTotals } from "./overview.js";
import { buildPageUrl, buildUpdatedUrl } from "./router.js";

const ZOOM_RESET = { offset: null, count: null };
const PERIOD_LABELS = { "1h": "Hour", "1d": "Day", "1w": "Week" };

function formatSubjectCounts(heatmap) {
  const visibleCount = heatmap.rows.reduce((sum, row) => sum + row.subjects, 0);
  const total = visibleCount < heatmap.subjects ? ` of ${formatInteger(heatmap.subjects)}` : "";
  const subjectsPerRow = heatmap.rows[0]?.subjects > 1 ? `, ${formatInteger(heatmap.rows[0].subjects)} to a row` : "";
  return formatInteger(visibleCount) + total + subjectsPerRow;
}

async function renderHeatmapCard({ route, selection, history }, rules) {
  const { order, prefix, offset, count, to } = route;
  const viewport = { order, prefix, offset, count, to, windows: getMaxWindowCount(), rows: 60 };
  const heatmap = await fetchJson("heatmap", { ...selection, contract: rules.id, ...viewport });
  const controls = [
    renderSelect("Order", "order", { "": "By name", missing: "Worst first" }, ZOOM_RESET),
    renderTextInput("Names from", "prefix", ZOOM_RESET),
    count && renderButtonLink(buildUpdatedUrl(ZOOM_RESET), "Zoom out"),
    heatmap.has_earlier && renderButtonLink(buildUpdatedUrl({ to: heatmap.windows[0].start }), "← Earlier"),
    to && renderButtonLink(buildUpdatedUrl({ to: null }), "Latest →"),
  ];
  const content = heatmap.rows.length
    ? [renderWindowTotals(heatmap.windows), renderHeatmap(heatmap, history, rules)]
    : renderEmptyState("No assessed scope matches.");
  return renderCard(["Subjects by windows", h("span.dim", formatSubjectCounts(heatmap))], controls, content);
}

function renderRollupProgress(rollup) {
  const observed = rollup.expected - rollup.waived - rollup.missing;
  const expected = rollup.unknown < rollup.scopes ? rollup.expected : null;
  const percent = formatPercent(observed, rollup.expected - rollup.waived);
  return h(".progress", renderMeter({ ...rollup, observed, expected }), h("span", percent));
}

async function renderRollupsCard({ route, selection }, rules) {
  const { every, cursor, to } = route;
  const page = await fetchJson("rollups", { ...selection, contract: rules.id, every, cursor, to, limit: 24 });

  function renderPeriodLink(row, index) {
    const periodEnd = page.items[index - 1]?.start; // the rows are in descending order
    const filter = rules.window && !every ? { window: row.start } : { from: row.start, to: periodEnd };
    const url = buildPageUrl("scopes", { contract: rules.id, ...filter });
    return renderLink(url, renderTime(row.start, formatShortDateTime));
  }
  const table = renderTable(page.items, {
    [rules.window ? "From" : "Due from"]: renderPeriodLink,
    Observed: renderRollupProgress,
    "Missing#": (row) => formatInteger(row.missing),
    "Waived#": (row) => row.waived > 0 && formatInteger(row.waived),
    "Scopes#": (row) => formatInteger(row.scopes),
    "Incomplete#": (row) => formatInteger(row.incomplete),
    "No denominator#": (row) => row.unknown > 0 && formatInteger(row.unknown),
    "Stable#": (row) => formatInteger(row.stable),
  });
  const periodSelect = renderSelect("By", "every", { "": rules.window ? "Window" : "Quarter-hour", ...PERIOD_LABELS });
  const pager = renderPager(page, "No scope has been assessed yet.");
  return renderCard("Over time", periodSelect, page.items.length > 0 && table, pager);
}

export function renderContractPage(context) {
  const rules = context.history.contracts.find(({ id }) => id === context.route.contract);
  if (!rules) throw new ApiError(404, `This policy has no contract "${context.route.contract}".`);
  const scopesLink = renderButtonLink(buildPageUrl("scopes", { contract: rules.id }), "All scopes");
  return [
    renderHeading(rules.id, formatContractRules(rules), scopesLink),
    rules.window && renderHeatmapCard(context, rules),
    renderRollupsCard(context, rules),
    renderAdviceCard(context, rules.id),
  ];
}
