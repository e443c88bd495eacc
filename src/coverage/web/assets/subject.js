// The page of one subject: its latest scopes and its evidence.

import { fetchPages } from "./api.js";
import {
  renderBadge,
  renderCard,
  renderHeading,
  renderLink,
  renderNotice,
  renderPager,
  renderScopeTable,
  renderTable,
  renderTime,
} from "./components.js";
import { h } from "./dom.js";
import { formatDateTime, formatDuration, formatShortDateTime } from "./format.js";
import { buildPageUrl, buildScopeUrl } from "./router.js";

const formatObservationDelay = (row) =>
  row.observed_at && formatDuration((Date.parse(row.observed_at) - Date.parse(row.occurred_at)) / 1000);

const formatScopeLabel = (row) =>
  row.window_start ? `${row.contract}, ${formatShortDateTime(row.window_start)}` : (row.group ?? row.contract);

function renderRecordSource(row) {
  const position = row.partition == null ? `row ${row.position}` : `partition ${row.partition}, offset ${row.position}`;
  const origin = row.origin && h(".dim", { title: row.origin }, `${row.origin.split("/").at(-1)}, ${position}`);
  return (origin || row.source_ref) && h("div", row.source_ref && h("code", row.source_ref), origin);
}

function formatRecordValues(row) {
  const entries = Object.entries(row.values).filter(([, value]) => value != null);
  return entries.map(([name, value]) => `${name} ${value}`).join(", ");
}

async function renderEvidenceCard({ selection, route, history }) {
  const page = await fetchPages(
    "evidence",
    { ...selection, subject: route.subject, cursor: route.cursor, limit: 50 },
    20,
  );
  const columns = {
    "Known at": (row) => renderTime(row.known_at),
    Event: (row) => (row.type || row.id ? h("div", row.type, h(".dim", row.id)) : h("span.dim", "a declaration")),
    Effect: (row) => h("div", renderBadge(row.effect), row.reason && h(".dim", row.reason)),
    Occurred: (row) => renderTime(row.occurred_at),
    "Delay#": formatObservationDelay,
    Number: (row) => row.sequence && [row.session, row.sequence].filter(Boolean).join(" / "),
    Values: formatRecordValues,
    Scope: (row) => row.scope && renderLink(buildScopeUrl(row.scope), formatScopeLabel(row)),
    Source: renderRecordSource,
  };
  const prunedNotice =
    history.pruned_before &&
    renderNotice(`The evidence of scopes that were settled before ${formatDateTime(history.pruned_before)} is pruned.`);
  return renderCard(
    ["Evidence", h("span.dim", "newest first")],
    null,
    prunedNotice,
    page.items.length > 0 && renderTable(page.items, columns),
    renderPager(page, route.cursor ? "There is nothing earlier." : "No record of it was known under this policy."),
  );
}

async function renderLatestScopesCard({ selection, route, history }) {
  const { items, next } = await fetchPages("assessments", { ...selection, group: route.subject, limit: 6 }, 1);
  const listLink = next && renderLink(buildPageUrl("scopes", { group: route.subject }), "All its scopes");
  return items.length > 0 && renderCard("Its latest scopes", listLink, renderScopeTable(items, history));
}

export const renderSubjectPage = (context) => [
  renderHeading(context.route.subject, "A subject: each of its records, and what that did"),
  renderLatestScopesCard(context),
  renderEvidenceCard(context),
];
