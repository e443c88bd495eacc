// The entry point: renders the page that the URL names, and polls the API to keep it current.

import { ApiError, fetchJson } from "./api.js";
import { renderHeading } from "./components.js";
import { renderContractPage } from "./contract.js";
import { openSignInDialog } from "./dialogs.js";
import { getElement, h, updateChildren } from "./dom.js";
import { formatDateTime, formatLocalIso, formatUtcIso, parseLocalTime, setTimeZone } from "./format.js";
import {
  renderAlertsPage,
  renderFindingPage,
  renderFindingsPage,
  renderFreshnessPage,
  renderScopesPage,
  renderWaiversPage,
} from "./lists.js";
import { renderOverviewPage } from "./overview.js";
import { buildPageUrl, buildQueryString, buildUpdatedUrl, getRoute, navigateTo } from "./router.js";
import { renderScopePage } from "./scope.js";
import { initSearch } from "./search.js";
import { renderSubjectPage } from "./subject.js";

// A page renderer takes the result of `buildPageContext`, and returns a list of sections or promises of sections.
const MENU_PAGE_RENDERERS = {
  overview: renderOverviewPage,
  scopes: renderScopesPage,
  findings: renderFindingsPage,
  freshness: renderFreshnessPage,
  waivers: renderWaiversPage,
  alerts: renderAlertsPage,
};
const PAGE_RENDERERS = new Map([
  ...Object.entries(MENU_PAGE_RENDERERS),
  ["contract", renderContractPage],
  ["scope", renderScopePage],
  ["subject", renderSubjectPage],
  ["finding", renderFindingPage],
]);
const POLL_INTERVAL_MS = 2_000;
const MAX_RENDER_AGE_MS = 15_000; // the ages on a page grow even while the ledger is unchanged
const RENDER_BACKOFF_FACTOR = 4; // a poll renders again only after this many times the last render's duration

const mainElement = getElement("page");
let lastRender = { url: null, stateKey: null, startedAt: 0, durationMs: 0 };
let latestRefreshId = 0; // of concurrent refreshes, only this one may change the page
let isRefreshing = false;

const formatHistoryKey = (row) => `${row.policy_id}/v${row.policy_version}`;

/** Returns the history that `route` names. The default is the highest version of the policy with the latest clock. */
function selectHistory(histories, route) {
  const resourceId = route.scope ?? route.id;
  const [policyId, version] = resourceId?.split("/") ?? [route.policy, route.version && `v${route.version}`];
  const latestHistory = histories.toSorted((left, right) => Date.parse(right.clock) - Date.parse(left.clock))[0];
  const candidates = histories.filter((history) => history.policy_id === (policyId ?? latestHistory?.policy_id));
  const selected = candidates.findLast((history) => !version || `v${history.policy_version}` === version);
  if (selected) return selected;
  throw new ApiError(404, histories.length ? "The ledger has no such history." : "The ledger has no history yet.");
}

/** Links inherit the policy from the URL, and a shared URL must not depend on which clock is the latest. */
function pinHistoryInUrl(history, histories) {
  const isHighestVersion = history === histories.findLast((other) => other.policy_id === history.policy_id);
  const version = isHighestVersion ? getRoute().version : history.policy_version;
  window.history.replaceState(null, "", buildQueryString({ ...getRoute(), policy: history.policy_id, version }));
}

/** Returns the parameter `as_of` with a UTC offset. One that has none is a local time. */
function normalizeAsOf(asOf) {
  const hasOffset = /(Z|[+-]\d\d:\d\d)$/.test(asOf);
  const isLocalTime = !hasOffset && !isNaN(Date.parse(`${asOf}Z`));
  const normalized = isLocalTime ? formatUtcIso(parseLocalTime(asOf)) : asOf;
  if (isNaN(Date.parse(normalized))) {
    throw new ApiError(400, `as_of: "${asOf}" is not a timestamp, such as 2026-03-11T09:10:00Z.`);
  }
  return normalized;
}

/** `ledger` is the response of `GET histories`. In the result, `selection` holds the API parameters of the history. */
function buildPageContext(ledger) {
  const history = selectHistory(ledger.items, getRoute());
  pinHistoryInUrl(history, ledger.items);
  setTimeZone(history.timezone);
  const route = getRoute();
  route.as_of &&= normalizeAsOf(route.as_of);
  return {
    route,
    history,
    selection: { policy: history.policy_id, version: history.policy_version, as_of: route.as_of },
    worker: ledger.workers.find((worker) => formatHistoryKey(worker) === formatHistoryKey(history)),
    acceptsWrites: ledger.accepts_writes,
    canWrite: ledger.accepts_writes && !route.as_of,
  };
}

function updateMenu(route) {
  function renderMenuLink(page) {
    const isCurrent = page === (route.page ?? "overview");
    const label = page[0].toUpperCase() + page.slice(1);
    return h("a", { href: buildPageUrl(page), "aria-current": isCurrent && "page" }, label);
  }
  updateChildren(getElement("pages"), Object.keys(MENU_PAGE_RENDERERS).map(renderMenuLink));
}

function updateTimeControls(histories, { route, history }) {
  const renderOption = (row) =>
    h("option", { value: formatHistoryKey(row) }, `${row.policy_id} v${row.policy_version}`);
  updateChildren(getElement("history"), histories.map(renderOption));
  const [startSeconds, clockSeconds] = [history.start, history.clock].map((time) =>
    Math.floor(Date.parse(time) / 1000),
  );
  Object.assign(getElement("scrubber"), { min: startSeconds, max: clockSeconds });
  const valueById = {
    history: formatHistoryKey(history),
    "as-of": formatLocalIso(route.as_of ?? history.clock),
    scrubber: route.as_of ? Date.parse(route.as_of) / 1000 : clockSeconds,
  };
  for (const [id, value] of Object.entries(valueById)) {
    if (document.activeElement !== getElement(id)) getElement(id).value = value;
  }
  getElement("zone").textContent = history.timezone;
  getElement("time-controls").hidden = false;
  getElement("time-controls").classList.toggle("past", Boolean(route.as_of));
  getElement("now").hidden = !route.as_of;
  setLiveStatus(route.as_of ? "Showing the past" : "Following the ledger");
}

/** Unchanged `text` is not written, since a screen reader would announce it again. */
function setLiveStatus(text) {
  const element = getElement("live-status");
  if (element.textContent !== text) element.textContent = text;
}

const renderError = (error) => h("p.notice.error", { role: "alert" }, error.message);

/** A new page shows each section as it loads. An update waits for all sections, which avoids layout shifts. */
async function loadPage(context, isNewPage, refreshId) {
  const renderPage = PAGE_RENDERERS.get(context.route.page ?? "overview");
  if (!renderPage) throw new ApiError(404, `There is no page "${context.route.page}".`);
  const pendingSections = (await renderPage(context)).map((section) => Promise.resolve(section).catch(renderError));
  const hasUrlChanged = lastRender.url !== location.search;
  const sections = pendingSections.map(() => h(".loading"));
  function showSections() {
    if (refreshId !== latestRefreshId) return;
    const children = sections.map((section) => section || h("template"));
    updateChildren(mainElement, children, hasUrlChanged);
  }
  await Promise.all(
    pendingSections.map(async (pendingSection, index) => {
      sections[index] = await pendingSection;
      if (isNewPage) showSections();
    }),
  );
  showSections();
  if (refreshId === latestRefreshId)
    document.title = `${mainElement.querySelector("h1").textContent} · coverage-engine`;
}

/** After a transient `error` the current page stays, under a banner. Any other error replaces the page. */
function showError(error) {
  const isTransient = !error.status || error.status >= 500;
  if (!(error instanceof ApiError)) console.error(error);
  if (isTransient && lastRender.url === location.search) {
    const banner = getElement("connection-error");
    const renderedAt = formatDateTime(lastRender.startedAt);
    banner.textContent = `${error.message} This page is as it was at ${renderedAt}, and may be out of date.`;
    banner.hidden = false;
    setLiveStatus("Out of touch");
    return;
  }
  const signInButton = error.status === 401 && h("button.primary", { onclick: openSignInDialog }, "Sign in");
  lastRender.url = null;
  updateChildren(mainElement, [renderHeading("Nothing to show", null, signInButton), renderError(error)]);
}

/** Returns whether an update would discard the user's input or text selection. */
const isUserInteracting = () =>
  document.querySelector("dialog, main input:focus, main :is(select:open)") || !getSelection().isCollapsed;

/** Returns a string that changes whenever the page's content may have changed. */
function computeStateKey({ route, history, worker }) {
  const clock = Math.min(Date.parse(history.clock), Date.parse(route.as_of) || Infinity);
  return JSON.stringify([clock, worker?.state, worker?.problems, innerWidth]);
}

/** Returns whether a poll should render the page again. `now` is in milliseconds since the epoch. */
function isRenderDue(route, stateKey, now) {
  const ageMs = now - lastRender.startedAt;
  const isOutdated = stateKey !== lastRender.stateKey || (!route.as_of && ageMs > MAX_RENDER_AGE_MS);
  return isOutdated && ageMs > RENDER_BACKOFF_FACTOR * lastRender.durationMs && !isUserInteracting();
}

/** Fetches the histories, and renders the page if that is due or `force` is set. */
async function refreshPage({ isNavigation = false, force = isNavigation } = {}) {
  const refreshId = ++latestRefreshId;
  const startedAt = Date.now();
  isRefreshing = true;
  mainElement.setAttribute("aria-busy", isNavigation);
  try {
    const ledger = await fetchJson("histories");
    if (refreshId !== latestRefreshId) return;
    const context = buildPageContext(ledger);
    const stateKey = computeStateKey(context);
    updateMenu(context.route);
    updateTimeControls(ledger.items, context);
    getElement("connection-error").hidden = true;
    if (!force && !isRenderDue(context.route, stateKey, startedAt)) return;
    const previousPage = new URLSearchParams(lastRender.url).get("page");
    const isNewPage = !lastRender.url || previousPage !== (context.route.page ?? null);
    await loadPage(context, isNewPage, refreshId);
    if (refreshId !== latestRefreshId) return;
    if (isNavigation && isNewPage && lastRender.url) {
      mainElement.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    lastRender = { url: location.search, stateKey, startedAt, durationMs: Date.now() - startedAt };
  } catch (error) {
    if (refreshId !== latestRefreshId) return;
    showError(error);
    lastRender.stateKey = null;
  } finally {
    if (refreshId === latestRefreshId) {
      isRefreshing = false;
      mainElement.setAttribute("aria-busy", false);
    }
  }
}

function initTimeControls() {
  function setAsOf(time) {
    navigateTo(buildUpdatedUrl({ as_of: time && formatUtcIso(time) }), { replace: Boolean(getRoute().as_of) });
  }
  getElement("as-of").addEventListener("change", ({ target }) => {
    if (target.value >= "1970") setAsOf(parseLocalTime(target.value));
  });
  getElement("scrubber").addEventListener("input", ({ target }) => {
    getElement("as-of").value = formatLocalIso(target.value * 1000);
    target.setAttribute("aria-valuetext", formatDateTime(target.value * 1000));
  });
  getElement("scrubber").addEventListener("change", ({ target }) => setAsOf(target.value * 1000));
  getElement("now").addEventListener("click", () => navigateTo(buildUpdatedUrl({ as_of: null })));
}

function initHistorySelect() {
  getElement("history").addEventListener("change", ({ target }) => {
    const route = getRoute();
    const [policy, version] = target.value.split("/v");
    const isHighestVersion = !target.selectedOptions[0].nextSibling?.value.startsWith(`${policy}/`);
    const page = Object.hasOwn(MENU_PAGE_RENDERERS, route.page) ? route.page : null;
    const asOf = policy === route.policy ? route.as_of : null;
    navigateTo(buildPageUrl(page, { policy, version: isHighestVersion ? null : version, as_of: asOf }));
  });
}

function initThemeToggle() {
  const { dataset } = document.documentElement;
  dataset.theme = localStorage.getItem("theme") ?? "";
  getElement("theme").addEventListener("click", () => {
    const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    dataset.theme = isDark ? "light" : "dark";
    localStorage.setItem("theme", dataset.theme);
  });
}

function handleLinkClick(event) {
  const href = event.target.closest("a")?.getAttribute("href");
  if (!href?.startsWith("?") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  navigateTo(href);
}

function pollLedger() {
  if (!document.hidden && !isRefreshing) refreshPage();
}

addEventListener("click", handleLinkClick);
addEventListener("popstate", () => refreshPage({ isNavigation: true }));
addEventListener("dialogclosed", () => refreshPage({ force: true }));
setInterval(pollLedger, POLL_INTERVAL_MS);
setTimeZone("UTC");
initTimeControls();
initHistorySelect();
initThemeToggle();
initSearch();
refreshPage({ isNavigation: true });
