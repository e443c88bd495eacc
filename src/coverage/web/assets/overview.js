// The overview page: the health checks, a card for each contract, the open scopes and the latest findings.

import { fetchJson, fetchPages } from "./api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderFindingTable,
  renderHeading,
  renderLink,
  renderNotice,
  renderScopeTable,
} from "./components.js";
import { h } from "./dom.js";
import { formatCount, formatDateTime, formatDuration, formatInteger, formatPercent } from "./format.js";
import { getMaxWindowCount, renderHeatmap } from "./heatmap.js";
import { buildPageUrl } from "./router.js";

// `page` and `filter` are the target of the check's link.
const HEALTH_CHECKS = {
  valid: { title: "Valid", text: "Were the records well formed?", page: "findings" },
  correlated: { title: "Correlated", text: "Do they belong somewhere?", page: "findings" },
  fresh: { title: "Fresh", text: "Is every flow alive?", page: "freshness" },
  complete: {
    title: "Complete",
    text: "Did all that was owed come?",
    page: "scopes",
    filter: { verdict: "incomplete" },
  },
  stable: { title: "Stable", text: "Have we stopped waiting?", page: "scopes", filter: { is_stable: false } },
};

function renderHealthCheck({ question, answer, detail }) {
  const { title, text, page, filter } = HEALTH_CHECKS[question];
  const content = [h("h2", title), h("p.question-text", text), renderBadge(answer), h("p", detail)];
  return h("a.question", { href: buildPageUrl(page, filter), "data-question": question }, content);
}

function formatWorkerStatus(history, worker) {
  if (!worker) return history.sealed ? "Replayed and sealed." : "Replayed. The clock stands still.";
  const isRunning = worker.state === "running";
  const totalLag = worker.partitions.reduce((sum, partition) => sum + partition.lag, 0);
  const blockingPartitions = worker.partitions.filter((partition) => partition.holds_clock).map(({ name }) => name);
  const sentences = [
    isRunning ? `Lag: ${formatInteger(totalLag)}.` : `Last heard from at ${formatDateTime(worker.reported_at)}.`,
    isRunning && blockingPartitions.length && `The clock is held by ${blockingPartitions.slice(0, 3).join(", ")}.`,
    worker.state === "silent" && "The clock stands still, so nobody is declared missing.",
  ];
  return [...sentences.filter(Boolean), ...worker.problems].join(" ");
}

function renderWorkerHealth({ history, worker, route }) {
  const isDegraded = worker?.problems.length && worker.state === "running";
  return h(
    ".question.worker",
    { "data-question": "worker" },
    h("h2", route.as_of ? "Worker, now" : "Worker"),
    h("p.question-text", "Are we ourselves alive?"),
    isDegraded ? renderBadge("no", "troubled") : renderBadge(worker?.state ?? "none"),
    h("p", formatWorkerStatus(history, worker)),
  );
}

async function renderHealthChecks(context) {
  const { items } = await fetchJson("overview", context.selection);
  return h(".questions", items[0].questions.map(renderHealthCheck), renderWorkerHealth(context));
}

export function formatContractRules(rules) {
  const parts = [
    rules.kind,
    rules.window ? `windows of ${rules.window}` : "batches",
    `stable ${formatDuration(rules.watermark_delay_s + rules.allowed_lateness_s)} after the deadline`,
    rules.target && `target ${formatPercent(rules.target, 1)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Returns the summary figures of a heat map's `windows`. */
export function renderWindowTotals(windows) {
  const sumField = (name) => windows.reduce((total, window) => total + Number(window[name]), 0);
  const renderFigure = (value, label) => h("div", h("strong", value), h("span", label));
  const requiredCount = sumField("expected") - sumField("waived");
  const observedPercent = formatPercent(requiredCount - sumField("missing"), requiredCount);
  return h(
    ".figures",
    renderFigure(observedPercent, `observed, in the last ${formatCount(windows.length, "window")}`),
    renderFigure(formatInteger(sumField("missing")), "missing"),
    sumField("waived") > 0 && renderFigure(formatInteger(sumField("waived")), "waived"),
    renderFigure(formatInteger(sumField("incomplete")), `of ${formatCount(sumField("scopes"), "scope")} incomplete`),
    sumField("unknown") > 0 && renderFigure(formatInteger(sumField("unknown")), "with no denominator"),
  );
}

async function renderLatestWindows({ history, selection }, rules) {
  const heatmap = await fetchJson("heatmap", {
    ...selection,
    contract: rules.id,
    windows: getMaxWindowCount(),
    rows: 40,
  });
  if (!heatmap.rows.length) return renderEmptyState("No window has been assessed yet.");
  return [renderWindowTotals(heatmap.windows), renderHeatmap(heatmap, history, rules)];
}

async function renderLatestBatches({ history, selection }, rules) {
  const filter = { ...selection, contract: rules.id };
  const [rollups, firstPage] = await Promise.all([
    fetchJson("rollups", { ...filter, limit: 1 }),
    fetchPages("assessments", { ...filter, limit: 8 }),
  ]);
  // Batches are sorted by name. If there are several pages, the latest are selected by deadline.
  const from = firstPage.next && rollups.items[0]?.start;
  const latestPage = from ? await fetchPages("assessments", { ...filter, from, limit: 8 }, 2) : firstPage;
  const rows = latestPage.items.length ? latestPage.items : firstPage.items;
  return rows.length ? renderScopeTable(rows, history) : renderEmptyState("No batch has been assessed yet.");
}

async function renderContractCard(context, rules) {
  const contractLink = renderLink(buildPageUrl("contract", { contract: rules.id }), rules.id);
  const scopesLink = renderLink(buildPageUrl("scopes", { contract: rules.id }), "All scopes");
  const content = await (rules.window ? renderLatestWindows(context, rules) : renderLatestBatches(context, rules));
  return renderCard([contractLink, h("span.dim", formatContractRules(rules))], scopesLink, content);
}

async function renderOpenScopesCard({ history, selection }) {
  const { items, next } = await fetchPages("open", { ...selection, limit: 5 });
  const title = ["Still open", h("span.dim", "running tallies, not assessments")];
  const listLink = next && renderLink(buildPageUrl("scopes", { status: "open" }), "All open scopes");
  return items.length > 0 && renderCard(title, listLink, renderScopeTable(items, history));
}

async function renderLatestFindingsCard({ selection }) {
  const { items } = await fetchPages("findings", { ...selection, limit: 5 });
  const content = items.length ? renderFindingTable(items) : renderEmptyState("None.");
  return renderCard("Latest findings", renderLink(buildPageUrl("findings"), "All findings"), content);
}

async function renderAlertsNotice({ selection, route }) {
  if (route.as_of) return false;
  const { items } = await fetchJson("alerts", { policy: selection.policy, firing: true });
  const unacknowledged = items.filter((alert) => !alert.acknowledgement);
  const alertsLink = renderLink(buildPageUrl("alerts"), `${formatCount(unacknowledged.length, "alert")} firing`);
  return unacknowledged.length > 0 && renderNotice(alertsLink, `. ${unacknowledged[0].summary}`);
}

export function renderOverviewPage(context) {
  const { history, route } = context;
  const subtitle = route.as_of
    ? `As known at ${formatDateTime(route.as_of)}`
    : `${formatCount(history.records.read, "record")} read · the clock stands at ${formatDateTime(history.clock)}`;
  return [
    renderHeading(`${history.policy_id} v${history.policy_version}`, subtitle),
    renderHealthChecks(context),
    !history.lateness_measured && renderNotice("Lateness was not measured: some records have no observation time."),
    renderAlertsNotice(context),
    ...history.contracts.map((rules) => renderContractCard(context, rules)),
    renderOpenScopesCard(context),
    renderLatestFindingsCard(context),
  ];
}
