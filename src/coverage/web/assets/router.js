// Client-side routing. The query string holds all of a page's state, so any URL can be shared.

const INHERITED_PARAMETERS = ["policy", "version", "as_of"];

/** Returns the query parameters of the current URL, as an object. */
export const getRoute = () => Object.fromEntries(new URLSearchParams(location.search));

/** Returns "?name=value&...", without the `parameters` that are null or empty. */
export function buildQueryString(parameters) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return `?${new URLSearchParams(entries)}`.replaceAll("%2F", "/").replaceAll("%3A", ":");
}

/** Returns the URL of `page`. It has the current history and `as_of`, unless `parameters` override them. */
export function buildPageUrl(page, parameters = {}) {
  const route = getRoute();
  const inherited = Object.fromEntries(INHERITED_PARAMETERS.map((name) => [name, route[name]]));
  return buildQueryString({ page, ...inherited, ...parameters });
}

/** Returns the current URL with the parameters in `changes` replaced, and the pagination cursor reset. */
export const buildUpdatedUrl = (changes) => buildQueryString({ ...getRoute(), cursor: null, ...changes });

/** Returns the URL of a scope's page. `revision` defaults to the latest. */
export const buildScopeUrl = (scopeId, revision) =>
  buildPageUrl("scope", { policy: null, version: null, scope: scopeId, revision });

/** With `replace`, `url` replaces the current entry of the browser's history. */
export function navigateTo(url, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event("popstate"));
}

/** Returns a scope's id, as the API forms it. `windowStart` is an ISO 8601 timestamp. */
export function buildScopeId(history, contractId, { tenant, environment, group }, windowStart) {
  const escapeName = (name) => (name ?? "").replaceAll("%", "%25").replaceAll("/", "%2F");
  const names = [tenant, environment, group].map(escapeName);
  const startSeconds = Date.parse(windowStart) / 1000;
  return [history.policy_id, `v${history.policy_version}`, contractId, ...names, startSeconds].join("/");
}
