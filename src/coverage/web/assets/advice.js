// The card of `advise`: the share of results that would have been corrected after each waiting time.

import { fetchJson } from "./api.js";
import { renderButtonLink, renderCard, renderDescriptionList, renderEmptyState, renderNotice } from "./components.js";
import { createSvg, h, isNarrowViewport } from "./dom.js";
import { formatCount, formatDuration, formatInteger, formatPercent } from "./format.js";
import { buildUpdatedUrl } from "./router.js";

const CARD_TITLE = "How long to wait";
const CHART_HEIGHT_PX = 172;
const PLOT_TOP_PX = 22;
const PLOT_BOTTOM_PX = 140;

/**
 * Returns a line chart of the corrected share of `resultType` ("first" or "stable") results, by the column
 * `waitColumn` of `rows`. The point at `configuredSeconds` is highlighted.
 */
function renderCorrectionChart(title, rows, waitColumn, resultType, configuredSeconds) {
  const getShare = (row) => row[`${resultType}_share`];
  const rowByWait = new Map(rows.map((row) => [row[waitColumn], row]));
  const points = [...rowByWait.values()]
    .filter((row) => getShare(row) != null)
    .sort((left, right) => left[waitColumn] - right[waitColumn]);
  const caption = h("figcaption", title);
  if (!points.length) return h("figure", caption, renderEmptyState("No scope has waited that long yet."));

  const maxShare = Math.max(...points.map(getShare)) || 1;
  const getX = (index) => `${(100 * (index + 0.5)) / points.length}%`;
  const getY = (row) => PLOT_BOTTOM_PX - ((PLOT_BOTTOM_PX - PLOT_TOP_PX) * getShare(row)) / maxShare;
  const configuredIndex = points.findIndex((row) => row[waitColumn] === configuredSeconds);
  const labelStride = Math.ceil(points.length / (isNarrowViewport() ? 5 : 8));

  function renderPoint(row, index) {
    const [x, y] = [getX(index), getY(row)];
    const waitLabel = formatDuration(row[waitColumn]);
    const counts = `${formatInteger(row[`${resultType}_corrected`])} of ${formatInteger(row[`${resultType}_scopes`])}`;
    const hasLabel = (index - Math.max(configuredIndex, 0)) % labelStride === 0;
    return [
      index > 0 && createSvg("line.step", { x1: getX(index - 1), x2: x, y1: getY(points[index - 1]), y2: y }),
      index === configuredIndex && createSvg("circle.selected", { cx: x, cy: y, r: 8 }),
      createSvg("circle.dot", { cx: x, cy: y, r: 3.5 }, createSvg("title", `${waitLabel}: ${counts}`)),
      hasLabel && createSvg("text.amount", { x, y: y - 11 }, formatPercent(getShare(row), 1)),
      hasLabel && createSvg("text.tick", { x, y: PLOT_BOTTOM_PX + 26 }, waitLabel),
    ];
  }
  const axis = createSvg("line.axis", { x1: 0, x2: "100%", y1: PLOT_BOTTOM_PX, y2: PLOT_BOTTOM_PX });
  const chart = createSvg("svg.timeline", { width: "100%", height: CHART_HEIGHT_PX }, axis, points.map(renderPoint));
  return h("figure", caption, chart);
}

function formatRecommendation({ stable, has_enough_evidence: hasEnoughEvidence, scopes_needed: minScopeCount }) {
  const caveat = hasEnoughEvidence ? "" : `; it takes ${formatCount(minScopeCount, "scope")} to be sure`;
  return `${formatDuration(stable.seconds)} after the deadline${caveat}`;
}

const formatDelays = ({ median, p99, longest }) =>
  `median ${formatDuration(median)}, p99 ${formatDuration(p99)}, longest ${formatDuration(longest)}`;

/** The advice reads all the evidence, so it is fetched only if the URL has the parameter `advice`. */
export async function renderAdviceCard({ route, selection }, contractId) {
  if (!route.advice) {
    const description = h("p.dim", "How often each wait would have needed a correction. It reads all the evidence.");
    return renderCard(CARD_TITLE, renderButtonLink(buildUpdatedUrl({ advice: 1 }), "Work it out"), description);
  }
  const advice = await fetchJson("advice", {
    policy: selection.policy,
    version: selection.version,
    contract: contractId,
  });
  if (!advice.delays) {
    return renderCard(
      CARD_TITLE,
      null,
      renderEmptyState("Lateness was never measured: no record has an observation time."),
    );
  }
  const firstChart = renderCorrectionChart(
    "First results corrected, by watermark_delay",
    advice.curve,
    "watermark_delay_s",
    "first",
    advice.watermark_delay_s,
  );
  const stableChart = renderCorrectionChart(
    "Stable results corrected, by allowed_lateness",
    advice.curve.filter((row) => row.watermark_delay_s === advice.watermark_delay_s),
    "allowed_lateness_s",
    "stable",
    advice.allowed_lateness_s,
  );
  return renderCard(
    CARD_TITLE,
    h("span.dim", "The ring marks the policy's own setting."),
    route.as_of && renderNotice("This rests on all the evidence, also what came after the chosen time."),
    h(".two-columns", firstChart, stableChart),
    renderDescriptionList({
      "Collection delay": formatDelays(advice.delays),
      "99.9% stay right": advice.recommendation && formatRecommendation(advice.recommendation),
    }),
  );
}
