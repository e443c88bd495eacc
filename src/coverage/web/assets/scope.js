// The page of one scope. `coverage` is the response of `GET coverage`: one revision, or the open scope's accumulator.

import { fetchJson, fetchPages } from "./api.js";
import {
  renderBadge,
  renderButtonLink,
  renderCard,
  renderDescriptionList,
  renderEmptyState,
  renderFindingTable,
  renderHeading,
  renderLink,
  renderMeter,
  renderNotice,
  renderPager,
  renderSubjectLink,
  renderTable,
  renderTime,
} from "./components.js";
import { renderWaiveButton } from "./dialogs.js";
import { h } from "./dom.js";
import {
  formatDateTime,
  formatDecimal,
  formatDuration,
  formatInteger,
  formatScopeName,
  formatShortDateTime,
  formatTimeOfDay,
} from "./format.js";
import { renderWaiverTable } from "./lists.js";
import { buildPageUrl, buildScopeUrl, buildUpdatedUrl } from "./router.js";
import { renderTimeline } from "./timeline.js";

const MAX_LISTED_REVISIONS = 12;
const MAX_LISTED_WAIVERS = 20;
const COUNTER_NAMES = ["duplicates", "collisions", "late", "retracted"];
const OPTIONAL_COUNTER_NAMES = ["redispatches", "unexpected"]; // omitted while 0

const renderStatement = (row) => (row.superseded_by ? h("del", row.statement) : row.statement);

function renderAssessmentSummary(coverage) {
  const { status, meets_target: meetsTarget } = coverage;
  const badges = [
    renderBadge(status),
    coverage.is_stable && status !== "stable" && renderBadge("stable"),
    status !== "open" && renderBadge(coverage.verdict),
    meetsTarget != null && (meetsTarget ? renderBadge("yes", "on target") : renderBadge("no", "below target")),
  ];
  const latestLink = renderLink(buildScopeUrl(coverage.scope), "Show the latest");
  return h(
    "section.card.assessment-summary",
    h(".badges", badges),
    h("p.statement", renderStatement(coverage)),
    renderMeter(coverage),
    coverage.superseded_by && renderNotice("A later revision supersedes this one. ", latestLink),
    status === "open" && h("p.dim", "A running tally is no assessment. The first comes after the deadline."),
    coverage.limited_by && renderNotice(`This answer is limited: ${coverage.limited_by}.`),
  );
}

function renderRevisionsCard({ route }, coverage, { items: revisions, next }) {
  const isTruncated = revisions.length > MAX_LISTED_REVISIONS && !route.all;
  const rows = isTruncated ? [revisions[0], ...revisions.slice(1 - MAX_LISTED_REVISIONS)] : revisions;
  const columns = {
    "Rev#": (row) => renderLink(buildScopeUrl(row.scope, row.revision), `${row.revision}`),
    "Known at": (row) => renderTime(row.known_at),
    Status: (row) => renderBadge(row.status),
    "Occurred on time#": (row) => formatInteger(row.observed_by_deadline),
    "Known on time#": (row) => row.known_by_deadline != null && formatInteger(row.known_by_deadline),
    Statement: renderStatement,
  };
  return renderCard(
    ["Revisions", h("span.dim", revisions.length ? "what was superseded is struck through" : "none yet")],
    isTruncated && renderLink(buildUpdatedUrl({ all: 1 }), `List all ${formatInteger(revisions.length)}`),
    renderTimeline(revisions, coverage),
    rows.length > 0 && renderTable(rows, columns, (row) => (row.id === coverage.id ? "selected" : "")),
    next && renderNotice(`Only the first ${formatInteger(revisions.length)} revisions are drawn.`),
  );
}

const buildScopeFilter = ({ contract, tenant, environment, group }) => ({ contract, tenant, environment, group });

/** Returns the fields of a waiver request that matches `missingItem`, in this scope only. */
function buildWaiverFilter(coverage, missingItem) {
  const scopeFilter = buildScopeFilter(coverage);
  if (missingItem.gap_start) return { ...scopeFilter, start: missingItem.gap_start, until: missingItem.gap_end };
  const timeRange = coverage.window_end && { start: coverage.window_start, until: coverage.window_end };
  return { ...scopeFilter, subjects: [missingItem.subject], ...timeRange };
}

function renderUnnamedNotice(row) {
  const reason = row.pruned ? "its evidence has been pruned" : "the batch was declared by count";
  return renderNotice(`${formatInteger(row.unnamed)} cannot be named: ${reason}.`);
}

async function renderMissingCard(context, coverage) {
  const { scope, revision, cursor, as_of } = context.route;
  const page = cursor ? await fetchJson("missing", { scope, revision, cursor, as_of }) : coverage.lacking;
  const namedRows = page.items.filter((row) => row.subject != null);

  function renderWaiveCell(row) {
    const isWaivable = !coverage.superseded_by && (row.gap_start || row.deadline);
    const targetName = row.gap_start ? `the gap from ${formatShortDateTime(row.gap_start)}` : row.subject;
    return isWaivable && renderWaiveButton(context, targetName, buildWaiverFilter(coverage, row));
  }
  const columns = {
    Subject: (row) => !row.slots && renderSubjectLink(row.subject),
    Due: (row) => renderTime(row.deadline, formatShortDateTime),
    "Other events#": (row) => row.events != null && formatInteger(row.events),
    "No reading from": (row) => renderTime(row.gap_start, formatShortDateTime),
    Until: (row) => renderTime(row.gap_end, formatTimeOfDay),
    Numbers: (row) => row.first_number != null && [...new Set([row.first_number, row.last_number])].join(" to "),
    "Count#": (row) => row.slots && formatInteger(row.slots),
    "#": renderWaiveCell,
  };
  const title = coverage.status === "open" ? "Not yet seen" : "Missing";
  const noMissingText =
    coverage.expected == null ? "There is no denominator, so nobody can be called missing." : "Nothing is missing.";
  return renderCard(
    [title, coverage.missing > 0 && h("span.dim", formatInteger(coverage.missing))],
    null,
    namedRows.length > 0 && renderTable(namedRows, columns),
    page.items.filter((row) => row.unnamed).map(renderUnnamedNotice),
    renderPager(page, coverage.missing > 0 ? "Only what is still to come." : noMissingText),
  );
}

/** Returns "141 accepted, 1 rejected". */
const formatNamedCounts = (countByName) =>
  Object.entries(countByName)
    .map(([name, count]) => `${formatInteger(count)} ${name}`)
    .join(", ");

function formatEventCounters(coverage) {
  const singularizeName = (name) => name.replace(/(?<=ch)es$|s$/, "");
  const names = [...COUNTER_NAMES, ...OPTIONAL_COUNTER_NAMES.filter((name) => coverage[name] > 0)];
  const counters = names.map((name) => [coverage[name] === 1 ? singularizeName(name) : name, coverage[name]]);
  return `${formatInteger(coverage.events)} unique; ${formatNamedCounts(Object.fromEntries(counters))}`;
}

const formatStatistics = ({ mean, min, max, count }) =>
  `mean ${formatDecimal(mean)}, from ${formatDecimal(min)} to ${formatDecimal(max)}, n = ${formatInteger(count)}`;

const formatSourceOffset = (cursor) =>
  cursor.file
    ? `${cursor.file}, row ${formatInteger(cursor.row)}`
    : `${cursor.topic}/${cursor.partition}, offset ${cursor.offset}`;

function renderCoverageCard(coverage) {
  const statistics = Object.entries(coverage.stats).map(([name, stats]) => [`Value: ${name}`, formatStatistics(stats)]);
  const sourceOffsets = coverage.cursors.map((cursor) => h("div", formatSourceOffset(cursor)));
  const details = renderDescriptionList({
    Expected:
      coverage.expected == null ? "no denominator" : `${formatInteger(coverage.expected)} (${coverage.denominator})`,
    Observed: formatInteger(coverage.observed),
    "Occurred by deadline": formatInteger(coverage.observed_by_deadline),
    "Known by deadline":
      coverage.known_by_deadline == null ? "not recorded" : formatInteger(coverage.known_by_deadline),
    Waived: coverage.waived > 0 && formatInteger(coverage.waived),
    Outcomes: formatNamedCounts(coverage.outcomes),
    Stages: formatNamedCounts(coverage.stages),
    ...Object.fromEntries(statistics),
    Events: formatEventCounters(coverage),
    Corrections: formatInteger(coverage.corrections),
    From: renderTime(coverage.window_start),
    Deadline: renderTime(coverage.deadline),
    "Stable due": renderTime(coverage.stable_due),
    "Newest occurred": renderTime(coverage.newest_occurred_at),
    "Newest observed": renderTime(coverage.newest_observed_at),
    Watermark: renderTime(coverage.watermark),
    "Allowed lateness": formatDuration(coverage.allowed_lateness_s),
    Policy: `${coverage.policy_id} v${coverage.policy_version}`,
    "Read so far": sourceOffsets.length > 0 && sourceOffsets,
  });
  return renderCard("Coverage", null, details);
}

async function renderScopeFindingsCard({ selection }, coverage, rules) {
  const filter = { ...buildScopeFilter(coverage), window: rules.window && coverage.window_start };
  const { items, next } = await fetchPages("findings", { ...selection, ...filter, from: filter.window, limit: 8 }, 2);
  const listLink = next && renderLink(buildPageUrl("findings", filter), "Look further");
  const content = items.length ? renderFindingTable(items, false) : renderEmptyState("None lately.");
  return (items.length > 0 || listLink) && renderCard("Findings", listLink, content);
}

/** `subject` is the scope's only subject, or false if it can have several. */
async function renderScopeWaiversCard(context, coverage, subject) {
  const { items } = await fetchPages("waivers", { ...context.selection, contract: coverage.contract, limit: 1000 });
  const matchesScope = (waiver) =>
    ["tenant", "environment", "group"].every((name) => [null, coverage[name]].includes(waiver[name]));
  // A null bound parses to NaN, so its comparison is false and the range is open on that side.
  const overlapsWindow = ({ start, until }) =>
    !(Date.parse(start) > Date.parse(coverage.deadline) || Date.parse(until) <= Date.parse(coverage.window_start));
  // The group is the subject, optionally followed by "/" and a session.
  const matchesSubject = ({ subjects }) =>
    !subject || !subjects || subjects.some((name) => `${coverage.group}/`.startsWith(`${name}/`));
  const waivers = items.filter(matchesScope).filter(overlapsWindow).filter(matchesSubject).slice(-MAX_LISTED_WAIVERS);
  const listLink = renderLink(buildPageUrl("waivers"), "All waivers");
  return waivers.length > 0 && renderCard("Waivers that may bear on it", listLink, renderWaiverTable(context, waivers));
}

export async function renderScopePage(context) {
  const { scope, revision, as_of } = context.route;
  const [coverage, revisions] = await Promise.all([
    fetchJson("coverage", { scope, revision, as_of }),
    fetchPages("history", { scope, as_of, limit: 5000 }),
  ]);
  const rules = context.history.contracts.find(({ id }) => id === coverage.contract);
  const subject = rules.subject_is_group && (coverage.lacking.items[0]?.subject ?? coverage.group);
  const subtitle = [
    renderLink(buildPageUrl("contract", { contract: coverage.contract }), coverage.contract),
    rules.window && ` · window from ${formatShortDateTime(coverage.window_start)}`,
    coverage.revision > 0 && ` · revision ${coverage.revision} of ${formatInteger(revisions.items.length)}`,
    ` · known at ${formatDateTime(coverage.known_at)}`,
  ];
  const evidenceLink = subject && renderButtonLink(buildPageUrl("subject", { subject }), "Its evidence");
  return [
    renderHeading(formatScopeName(coverage) || coverage.contract, subtitle, evidenceLink),
    renderAssessmentSummary(coverage),
    renderRevisionsCard(context, coverage, revisions),
    renderMissingCard(context, coverage).then((card) => h(".two-columns", card, renderCoverageCard(coverage))),
    renderScopeWaiversCard(context, coverage, subject),
    renderScopeFindingsCard(context, coverage, rules),
  ];
}
