// UI components that several pages use. Each `render` function returns DOM nodes.

import { h } from "./dom.js";
import { formatDateTime, formatInteger, formatScopeName, formatShortDateTime, humanizeIdentifier } from "./format.js";
import { buildPageUrl, buildScopeUrl, buildUpdatedUrl, getRoute, navigateTo } from "./router.js";

// Each state has a symbol and a label, so that colour is never the only cue.
const BADGE_STYLES = [
  {
    className: "success",
    symbol: "✓",
    states: ["yes", "complete", "fresh", "running", "counted", "resolved", "in force"],
  },
  {
    className: "warning",
    symbol: "!",
    states: ["no", "incomplete", "stale", "never observed", "unbooked", "firing", "waiting"],
  },
  { className: "danger", symbol: "✕", states: ["silent", "retrying", "failed", "collision", "invalid", "clock_skew"] },
  { className: "stable", symbol: "■", states: ["stable"] },
  { className: "corrected", symbol: "↻", states: ["corrected"] },
  { className: "preliminary", symbol: "◧", states: ["preliminary"] },
  { className: "open", symbol: "□", states: ["open", "starting", "pending"] },
  { className: "unknown", symbol: "?", states: ["unknown"] },
];
const DEFAULT_BADGE_STYLE = { className: "plain", symbol: "–" };

export function renderBadge(state, label = humanizeIdentifier(state)) {
  const { className, symbol } = BADGE_STYLES.find(({ states }) => states.includes(state)) ?? DEFAULT_BADGE_STYLE;
  return h(`span.badge.${className}`, h("span.symbol", { "aria-hidden": "true" }, symbol), label);
}

export const renderLink = (href, ...content) => h("a", { href }, content);
export const renderButtonLink = (href, label) => h("a.button", { href }, label);
export const renderSubjectLink = (subject) => renderLink(buildPageUrl("subject", { subject }), subject);
export const renderScopeLink = (row) => renderLink(buildScopeUrl(row.scope), formatScopeName(row) || row.contract);
export const renderEmptyState = (text) => h("p.empty", text);
export const renderNotice = (...content) => h("p.notice", content);

export const renderHeading = (title, subtitle, ...actions) =>
  h(".heading", h("div", h("h1", title), subtitle && h("p.dim", subtitle)), h(".actions", actions));

export const renderCard = (title, actions, ...content) =>
  h("section.card", h(".card-head", h("h2", title), h(".actions", actions)), content);

/**
 * `cellRenderers` maps each header to a function of a row and its index. A header that ends in "#" marks a numeric
 * column. A column whose cells are all empty is omitted.
 */
export function renderTable(rows, cellRenderers, getRowClass = () => "") {
  const hasContent = (cell) => cell != null && cell !== false && cell !== "";
  const columns = Object.entries(cellRenderers)
    .map(([header, renderCell]) => ({
      label: header.replace("#", ""),
      className: header.endsWith("#") ? "number" : "",
      cells: rows.map(renderCell),
    }))
    .filter(({ cells }) => cells.some(hasContent));
  const renderRow = (row, index) =>
    h(
      "tr",
      { class: getRowClass(row) },
      columns.map(({ label, className, cells }) => h(`td.${className}`, { "data-label": label }, cells[index] || null)),
    );
  const headerCells = columns.map(({ label, className }) => h(`th.${className}`, { scope: "col" }, label));
  return h(".table-container", h("table", h("thead", h("tr", headerCells)), h("tbody", rows.map(renderRow))));
}

/** A term whose value is falsy is omitted. */
export function renderDescriptionList(valueByTerm) {
  const entries = Object.entries(valueByTerm).filter(([, value]) => value);
  return h(
    "dl",
    entries.map(([term, value]) => [h("dt", term), h("dd", value)]),
  );
}

export const renderTime = (time, formatTime = formatDateTime) =>
  time && h("time", { datetime: time }, formatTime(time));

/** Returns a stacked bar of the observed, waived and missing fractions of `expected`. */
export function renderMeter({ expected, observed, waived, missing }) {
  if (expected == null) return h(".meter.no-denominator", { "aria-hidden": "true" });
  const counts = Object.entries({ observed, waived, missing }).filter(([, count]) => count > 0);
  const segments = counts.map(([name, count]) => h(`i.${name}`, { style: { "flex-grow": (1000 * count) / expected } }));
  return h(".meter", { "aria-hidden": "true" }, segments);
}

function renderProgress(row) {
  const denominator = row.expected != null && ` of ${formatInteger(row.expected)}`;
  return h(".progress", renderMeter(row), h("span", formatInteger(row.observed), denominator));
}

/** `rows` are assessments or open scopes of `history`. */
export function renderScopeTable(rows, history) {
  const rulesByContract = Object.fromEntries(history.contracts.map((rules) => [rules.id, rules]));
  const isWindowed = (row) => rulesByContract[row.contract]?.window;
  const hasSeveralContracts = new Set(rows.map((row) => row.contract)).size > 1;
  return renderTable(rows, {
    Scope: renderScopeLink,
    Contract: (row) => hasSeveralContracts && row.contract,
    Window: (row) => isWindowed(row) && renderTime(row.window_start, formatShortDateTime),
    Due: (row) => !isWindowed(row) && renderTime(row.deadline, formatShortDateTime),
    Status: (row) => renderBadge(row.is_stable ? "stable" : row.status),
    Verdict: (row) => row.status !== "open" && renderBadge(row.verdict),
    Observed: renderProgress,
    "Missing#": (row) => formatInteger(row.missing),
    "Waived#": (row) => row.waived > 0 && formatInteger(row.waived),
    "Limited by": (row) => row.limited_by,
  });
}

export const renderFindingTable = (rows, includeScope = true) =>
  renderTable(rows, {
    "Known at": (row) => renderLink(buildPageUrl("finding", { id: row.id }), renderTime(row.known_at)),
    Kind: (row) => h("code", row.kind),
    Scope: (row) => includeScope && row.scope && renderScopeLink(row),
    "Count#": (row) => formatInteger(row.count),
    Message: (row) => row.message,
  });

/** Returns the pagination links of an API page, and `emptyText` if the page is empty and the last. */
export function renderPager({ items, next }, emptyText) {
  const text = next ? "None in this stretch of the history. There is more to look through." : emptyText;
  const { cursor } = getRoute();
  const firstPageLink = cursor && renderButtonLink(buildUpdatedUrl({}), "First page");
  const nextPageLink = next && renderButtonLink(buildUpdatedUrl({ cursor: next }), "Next page");
  return [!items.length && renderEmptyState(text), (next || cursor) && h(".pager", firstPageLink, nextPageLink)];
}

/** Returns a listener that writes a control's value to the query parameter `name`, and applies `otherChanges` too. */
function createParameterListener(name, otherChanges) {
  return ({ target }) => navigateTo(buildUpdatedUrl({ [name]: target.value, ...otherChanges }));
}

/** Returns a select that is bound to the query parameter `name`. */
export function renderSelect(label, name, labelByValue, otherChanges = {}) {
  const selectedValue = getRoute()[name] ?? "";
  const options = Object.entries(labelByValue).map(([value, optionLabel]) =>
    h("option", { value, selected: value === selectedValue }, optionLabel),
  );
  return h("label", label, h("select", { name, onchange: createParameterListener(name, otherChanges) }, options));
}

/** Returns a text input that is bound to the query parameter `name`. */
export function renderTextInput(label, name, otherChanges = {}) {
  const onchange = createParameterListener(name, otherChanges);
  return h("label", label, h("input", { name, type: "text", value: getRoute()[name] ?? "", onchange }));
}

/** Returns the `labelByValue` of a select that filters by one of `values`, or by none. */
export const buildFilterOptions = (values) => ({
  "": "Any",
  ...Object.fromEntries(values.map((value) => [value, humanizeIdentifier(value)])),
});
