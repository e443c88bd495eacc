// The client of the HTTP API. Paths are relative to `api/v1/`.

import { buildQueryString } from "./router.js";

const MAX_ITEMS_PER_PAGE = 1000;

export const getToken = () => sessionStorage.getItem("token");
export const setToken = (token) => sessionStorage.setItem("token", token);

/** A failed request. `status` is the HTTP status, or 0 if there was no response. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A `JSON.parse` reviver. Returns an integer that a float cannot hold, such as a sequence number, as its digits. */
function preserveLargeInteger(_, value, context) {
  const isUnsafeInteger = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isUnsafeInteger && /^-?\d+$/.test(context?.source ?? "") ? context.source : value;
}

/** Returns the successful `Response`, or throws `ApiError`. `options` are those of `fetch`. */
export async function sendRequest(path, options = {}) {
  const headers = { ...options.headers, ...(getToken() && { Authorization: `Bearer ${getToken()}` }) };
  const response = await fetch(`api/v1/${path}`, { ...options, headers }).catch(() => {
    throw new ApiError(0, "The server does not answer.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(response.status, detail ?? `The server answered with status ${response.status}.`);
}

export async function fetchJson(path, parameters = {}) {
  const response = await sendRequest(path + buildQueryString(parameters));
  return JSON.parse(await response.text(), preserveLargeInteger);
}

export async function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  const response = await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
  return response.json();
}

/**
 * Returns `{items, next}` with up to `limit` items, from at most `maxRequestCount` requests.
 * One request is not enough, since the API may return a short page before the end of a list.
 */
export async function fetchPages(path, { limit, cursor, ...parameters }, maxRequestCount = 6) {
  const items = [];
  let next = cursor;
  let requestCount = 0;
  do {
    const pageSize = Math.min(limit - items.length, MAX_ITEMS_PER_PAGE);
    const page = await fetchJson(path, { ...parameters, limit: pageSize, cursor: next });
    items.push(...page.items);
    next = page.next;
    requestCount += 1;
  } while (next && items.length < limit && requestCount < maxRequestCount);
  return { items, next };
}
