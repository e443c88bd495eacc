// Formats numbers, times and names. A `time` is an ISO 8601 string or milliseconds since the epoch.

let dateTimeFormat;

/** Sets the IANA time zone in which local times are formatted and parsed. */
export function setTimeZone(timeZone) {
  dateTimeFormat = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
}

/** Returns the local time, as in "2026-03-11 09:10:00". */
export const formatDateTime = (time) => (time == null ? "–" : dateTimeFormat.format(new Date(time)));
export const formatShortDateTime = (time) => formatDateTime(time).replace(/:00$/, "");
export const formatTimeOfDay = (time) => formatDateTime(time).slice(11).replace(/:00$/, "");
/** Returns the local time as a `datetime-local` input takes it. */
export const formatLocalIso = (time) => formatDateTime(time).replace(" ", "T");
export const formatUtcIso = (time) => new Date(time).toISOString().replace(".000Z", "Z");

/** Returns milliseconds since the epoch. `text` is an ISO 8601 local time with no offset. */
export function parseLocalTime(text) {
  const naiveMs = Date.parse(`${text}Z`);
  const getUtcOffsetMs = (time) => Date.parse(`${formatLocalIso(time)}Z`) - time;
  // The first estimate may lie on the other side of a change of offset.
  const estimateMs = naiveMs - getUtcOffsetMs(naiveMs);
  return naiveMs - getUtcOffsetMs(estimateMs);
}

export const formatInteger = (value) => (value == null ? "–" : BigInt(value).toLocaleString("en"));
export const formatDecimal = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 6 }) ?? "–";
/** Returns "1 scope" or "1,200 scopes". */
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
export const humanizeIdentifier = (identifier) => identifier.replaceAll("_", " ");

/** Returns `part` as a percentage of `total`. It is never rounded to 0% or 100%. */
export function formatPercent(part, total) {
  if (!Number(total)) return "–";
  const percent = (100 * part) / total;
  if (percent > 99.9 && percent < 100) return ">99.9%";
  return percent > 0 && percent < 0.1 ? "<0.1%" : `${Number(percent.toFixed(1))}%`;
}

/** Returns `seconds` in its two largest units, as in "1h 30m". */
export function formatDuration(seconds) {
  if (seconds == null) return "–";
  if (seconds < 0) return `−${formatDuration(-seconds)}`;
  if (seconds < 60) return `${Number(seconds.toPrecision(2))}s`;
  const amountByUnit = { d: seconds / 86400, h: (seconds / 3600) % 24, m: (seconds / 60) % 60, s: seconds % 60 };
  const components = Object.entries(amountByUnit).map(([unit, amount]) => [unit, Math.floor(amount)]);
  const firstIndex = components.findIndex(([, amount]) => amount);
  const largestComponents = components.slice(firstIndex, firstIndex + 2);
  return largestComponents.flatMap(([unit, amount]) => (amount ? `${amount}${unit}` : [])).join(" ");
}

/** Returns "tenant / environment / group", without those that `row` does not have. */
export const formatScopeName = (row) => [row.tenant, row.environment, row.group].filter(Boolean).join(" / ");
