// The list pages: scopes, findings, a finding's records, freshness, waivers and alerts.

import { fetchJson, fetchPages, getToken, sendRequest } from "./api.js";
import {
  buildFilterOptions,
  renderBadge,
  renderCard,
  renderDescriptionList,
  renderEmptyState,
  renderFindingTable,
  renderHeading,
  renderNotice,
  renderPager,
  renderScopeLink,
  renderScopeTable,
  renderSelect,
  renderSubjectLink,
  renderTable,
  renderTextInput,
  renderTime,
} from "./components.js";
import { renderAcknowledgeButton, renderRevokeButton } from "./dialogs.js";
import { h } from "./dom.js";
import {
  formatDateTime,
  formatDuration,
  formatInteger,
  formatScopeName,
  formatShortDateTime,
  humanizeIdentifier,
} from "./format.js";
import { buildQueryString, buildUpdatedUrl } from "./router.js";

const ROWS_PER_PAGE = 50;
const MAX_LISTED_ALERTS = 200;
const MAX_LISTED_SUBJECTS = 5;
const TIME_PARAMETERS = ["window", "from", "to"];

const pickParameters = (route, ...names) => Object.fromEntries(names.map((name) => [name, route[name]]));

function renderContractSelect(history) {
  const contractOptions = Object.fromEntries(history.contracts.map(({ id }) => [id, id]));
  return renderSelect("Contract", "contract", { "": "Any", ...contractOptions });
}

/** Returns a removable chip for each of the parameters `names` that `route` sets. They have no other control. */
function renderFilterChips(route, ...names) {
  function renderChip(name) {
    const value = TIME_PARAMETERS.includes(name) ? formatShortDateTime(route[name]) : route[name];
    return h("a.button.chip", { href: buildUpdatedUrl({ [name]: null }) }, `${name} ${value} ✕`);
  }
  return names.filter((name) => route[name]).map(renderChip);
}

function renderExportLink(parameters) {
  const path = `assessments.csv${buildQueryString(parameters)}`;
  // A plain link cannot send the Authorization header.
  async function downloadWithToken(event) {
    if (!getToken()) return;
    event.preventDefault();
    const response = await sendRequest(path);
    const href = URL.createObjectURL(await response.blob());
    h("a", { href, download: "assessments.csv" }).click();
  }
  return h("a.button", { href: `api/v1/${path}`, download: true, onclick: downloadWithToken }, "Export CSV");
}

/** Returns an untitled card with `renderItems` of the items of `page`, and its pager. */
const renderListCard = (page, renderItems, emptyText) =>
  h("section.card", page.items.length > 0 && renderItems(page.items), renderPager(page, emptyText));

export function renderScopesPage({ route, selection, history }) {
  const isOpen = route.status === "open";
  const scopeFilter = {
    ...selection,
    ...pickParameters(route, "contract", "tenant", "environment", "group", "window"),
  };
  const assessmentFilter = { ...scopeFilter, ...pickParameters(route, "status", "verdict", "is_stable", "from", "to") };
  const statusOptions = { ...buildFilterOptions(["open", "preliminary", "corrected", "stable"]), "": "Assessed" };
  const controls = [
    renderContractSelect(history),
    renderSelect("Status", "status", statusOptions),
    !isOpen && renderSelect("Verdict", "verdict", buildFilterOptions(["complete", "incomplete", "unknown"])),
    !isOpen && renderSelect("Stable", "is_stable", { "": "Any", true: "yes", false: "not yet" }),
    renderTextInput("Group", "group"),
    renderFilterChips(route, "tenant", "environment", "window", ...(isOpen ? [] : ["from", "to"])),
  ];
  async function renderScopeList() {
    const [path, filter] = isOpen ? ["open", scopeFilter] : ["assessments", assessmentFilter];
    const order = route.window ? "asc" : "desc";
    const page = await fetchPages(path, { ...filter, order, cursor: route.cursor, limit: ROWS_PER_PAGE });
    // The search box links to a batch by its group, and that batch may still be open.
    if (!isOpen && route.group && !page.items.length) page.items = (await fetchJson("open", scopeFilter)).items;
    return renderListCard(page, (items) => renderScopeTable(items, history), "No scope matches.");
  }
  const subtitle = isOpen ? "Running tallies, before their first result" : "Each scope's latest revision";
  return [
    renderHeading("Scopes", subtitle, !isOpen && renderExportLink(assessmentFilter)),
    h(".controls", controls),
    renderScopeList(),
  ];
}

export function renderFindingsPage({ route, selection, history }) {
  async function renderControls() {
    const overview = await fetchJson("overview", selection);
    const kindOptions = Object.entries(overview.items[0].findings).map(([kind, count]) => [
      kind,
      `${humanizeIdentifier(kind)} (${formatInteger(count)})`,
    ]);
    return h(
      ".controls",
      renderSelect("Kind", "kind", { "": "Any", ...Object.fromEntries(kindOptions) }),
      renderContractSelect(history),
      renderFilterChips(route, "tenant", "environment", "group", "window"),
    );
  }
  async function renderFindingList() {
    const filter = pickParameters(route, "kind", "contract", "tenant", "environment", "group", "window", "cursor");
    const page = await fetchPages("findings", { ...selection, ...filter, limit: ROWS_PER_PAGE });
    return renderListCard(page, renderFindingTable, "No finding matches.");
  }
  return [renderHeading("Findings", "Nothing is dropped in silence"), renderControls(), renderFindingList()];
}

const renderCodeBlock = (value) => value && h("code.block", typeof value === "string" ? value : JSON.stringify(value));

const formatRecordLocation = (record) =>
  record.file
    ? `${record.file}, row ${record.row}`
    : record.topic && `${record.topic}/${record.partition}, offset ${record.offset}`;

const renderFindingDetails = (finding) =>
  renderDescriptionList({
    Message: finding.message,
    Count: formatInteger(finding.count),
    Scope: finding.scope && renderScopeLink(finding),
  });

export async function renderFindingPage({ route, selection }) {
  const knownAtMs = Number(route.id?.split("/").at(-2)) * 1000; // a finding's id holds its tick, in seconds
  const page = await fetchJson("findings/records", { id: route.id, cursor: route.cursor });
  const tickRange = { from: new Date(knownAtMs).toISOString(), to: new Date(knownAtMs + 1).toISOString() };
  const tickFindings = await fetchPages("findings", { ...selection, ...tickRange, limit: 5000 });
  const finding = tickFindings.items.find(({ id }) => id === route.id);
  if (knownAtMs > Date.parse(route.as_of)) {
    return [renderHeading("Finding"), renderNotice(`It became known later, at ${formatDateTime(knownAtMs)}.`)];
  }
  const recordTable = renderTable(page.items, {
    Subject: (row) => row.subject && renderSubjectLink(row.subject),
    Id: (row) => row.id,
    "Read from": formatRecordLocation,
    "Source ref": (row) => row.source_ref,
    Reason: (row) => row.reason,
    Record: (row) => renderCodeBlock(row.content ?? row.text),
    "Collides with": (row) => renderCodeBlock(row.collides_with),
  });
  const title = finding ? `Finding: ${humanizeIdentifier(finding.kind)}` : "Finding";
  const pager = renderPager(page, "It concerns no single record.");
  return [
    renderHeading(title, `Known at ${formatDateTime(knownAtMs)}`),
    finding && h("section.card", renderFindingDetails(finding)),
    renderCard("The records concerned", null, page.items.length > 0 && recordTable, pager),
  ];
}

function renderFlowsCard({ flows, flow_count: flowCount }) {
  const table = renderTable(flows, {
    Flow: (row) => row.name,
    State: (row) => renderBadge(row.state),
    "Newest event": (row) => renderTime(row.newest_occurred_at),
    "Age#": (row) => row.age_s != null && formatDuration(row.age_s),
    "Max age#": (row) => row.max_age_s && formatDuration(row.max_age_s),
    "Why it may be silent": (row) => row.reason,
  });
  return renderCard(
    "Flows",
    null,
    flows.length ? table : renderEmptyState("No flow is booked or observed."),
    flowCount > flows.length &&
      renderNotice(`Only ${formatInteger(flows.length)} of ${formatInteger(flowCount)} are listed.`),
  );
}

function renderSourceDelaysCard(sources) {
  const table = renderTable(sources, {
    Source: (row) => row.source,
    "Events#": (row) => formatInteger(row.events),
    "With no subject#": (row) => formatInteger(row.uncorrelated),
    "Mean delay#": (row) => formatDuration(row.mean_delay_s),
    "Longest#": (row) => formatDuration(row.longest_delay_s),
    "Skew#": (row) => formatDuration(row.greatest_skew_s),
  });
  return sources.length > 0 && renderCard("Collection delay", null, table);
}

function renderFlowChangesCard(page) {
  const table = renderTable(page.items, {
    "Known at": (row) => renderTime(row.known_at),
    Flow: (row) => [row.source, row.type, row.tenant, row.environment].filter(Boolean).join("/"),
    Became: (row) => renderBadge(row.state),
  });
  return renderCard("Changes of state", null, page.items.length > 0 && table, renderPager(page, "None."));
}

export async function renderFreshnessPage({ route, selection }) {
  const [freshnessPage, changesPage] = await Promise.all([
    fetchJson("freshness", selection),
    fetchPages("freshness/changes", { ...selection, cursor: route.cursor, limit: 20 }),
  ]);
  const [freshness] = freshnessPage.items;
  return [
    renderHeading("Freshness", "A fresh flow is alive. That says nothing of completeness."),
    renderFlowsCard(freshness),
    renderSourceDelaysCard(freshness.sources),
    renderFlowChangesCard(changesPage),
  ];
}

function formatSubjectList(subjects) {
  const omittedCount = subjects.length - MAX_LISTED_SUBJECTS;
  const suffix = omittedCount > 0 ? ` and ${formatInteger(omittedCount)} more` : "";
  return subjects.slice(0, MAX_LISTED_SUBJECTS).join(", ") + suffix;
}

function getWaiverState(waiver) {
  if (waiver.revoked_at) return "revoked";
  return waiver.known_at && !waiver.revoked_by ? "in force" : "pending";
}

const renderWaiverTarget = (waiver) =>
  h(
    "div",
    waiver.subjects && h("div", formatSubjectList(waiver.subjects)),
    (waiver.start || waiver.until) &&
      h("div", `${formatShortDateTime(waiver.start)} to ${formatShortDateTime(waiver.until)}`),
    h(".dim", [waiver.contract, formatScopeName(waiver)].filter(Boolean).join(" / ")),
  );

const renderAttribution = (author, reason, time) => h("div", `${author}: ${reason}`, h(".dim", renderTime(time)));

export const renderWaiverTable = (context, waivers) =>
  renderTable(waivers, {
    "No.#": (row) => `${row.number}`,
    State: (row) => renderBadge(getWaiverState(row)),
    Covers: renderWaiverTarget,
    Granted: (row) => renderAttribution(row.author, row.reason, row.known_at),
    Revoked: (row) => row.revoked_by && renderAttribution(row.revoked_by, row.revoked_for, row.revoked_at),
    "#": (row) => !row.revoked_by && renderRevokeButton(context, row.number),
  });

export async function renderWaiversPage(context) {
  const page = await fetchPages("waivers", {
    ...context.selection,
    cursor: context.route.cursor,
    limit: ROWS_PER_PAGE,
  });
  const hint = context.acceptsWrites
    ? "on a scope's page"
    : "with the waive command, or here once the server has a token";
  return [
    renderHeading("Waivers", "What is excused, by whom and why"),
    renderListCard(page, (items) => renderWaiverTable(context, items), `There is no waiver. Grant one ${hint}.`),
  ];
}

export async function renderAlertsPage(context) {
  const asOfMs = Date.parse(context.route.as_of) || Infinity;
  const { items } = await fetchJson("alerts", { policy: context.selection.policy, limit: MAX_LISTED_ALERTS });
  const alerts = items.filter((alert) => Date.parse(alert.fired_at) <= asOfMs);
  const isResolved = (alert) => Date.parse(alert.resolved_at) <= asOfMs;
  const table = renderTable(alerts, {
    Fired: (row) => renderTime(row.fired_at),
    State: (row) => renderBadge(isResolved(row) ? "resolved" : "firing"),
    Summary: (row) => h("div", row.summary, isResolved(row) && h(".dim", row.resolution)),
    Acknowledged: ({ acknowledgement }) => acknowledgement && `${acknowledgement.author}: ${acknowledgement.reason}`,
    "#": (row) => !isResolved(row) && !row.acknowledgement && renderAcknowledgeButton(context, row.id),
  });
  return [
    renderHeading("Alerts", `The latest ${MAX_LISTED_ALERTS}. An acknowledgement only silences.`),
    h("section.card", alerts.length ? table : renderEmptyState("None. Only a policy with a webhook raises alerts.")),
  ];
}
