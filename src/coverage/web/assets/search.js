// The search box, which suggests subjects and batches.

import { fetchJson } from "./api.js";
import { getElement, h } from "./dom.js";
import { buildPageUrl, getRoute, navigateTo } from "./router.js";

const DEBOUNCE_MS = 120;
const NO_SELECTION = -1;
const INDEX_DELTA_BY_KEY = { ArrowDown: 1, ArrowUp: -1 };

const searchForm = getElement("search");
const searchInput = searchForm.querySelector("input");
const matchList = getElement("matches");
let matchUrls = [];
let selectedIndex = NO_SELECTION;
let debounceTimer = null;

function buildMatchUrl(match) {
  const selection = { policy: match.policy_id, version: null };
  if (match.type === "subject") return buildPageUrl("subject", { ...selection, subject: match.name });
  return buildPageUrl("scopes", { ...selection, contract: match.contract, group: match.name });
}

function showMatches(matches) {
  const renderOption = (match, index) =>
    h(
      "li",
      { id: `match-${index}`, role: "option", onpointerdown: () => openResult(matchUrls[index]) },
      match.name,
      h("span.dim", `${match.type} · ${match.policy_id}`),
    );
  matchUrls = matches.map(buildMatchUrl);
  matchList.replaceChildren(...matches.map(renderOption));
  matchList.hidden = !matches.length;
  searchInput.setAttribute("aria-expanded", !matchList.hidden);
  selectMatch(NO_SELECTION);
}

function selectMatch(index) {
  selectedIndex = index;
  [...matchList.children].forEach((option, optionIndex) => option.setAttribute("aria-selected", optionIndex === index));
  searchInput.setAttribute("aria-activedescendant", matchList.children[index]?.id ?? "");
}

function openResult(url) {
  searchInput.value = "";
  searchInput.blur();
  navigateTo(url);
}

async function loadMatches() {
  const query = searchInput.value.trim();
  // A failure is ignored, since Enter still opens the subject of the exact name.
  const response = query ? await fetchJson("search", { q: query, as_of: getRoute().as_of }).catch(() => null) : null;
  const isCurrent = query === searchInput.value.trim() && document.activeElement === searchInput;
  if (isCurrent) showMatches(response?.items ?? []);
}

export function initSearch() {
  searchInput.addEventListener("input", () => {
    clearTimeout(debounceTimer);
    selectMatch(NO_SELECTION);
    debounceTimer = setTimeout(loadMatches, DEBOUNCE_MS);
  });
  searchInput.addEventListener("blur", () => showMatches([]));
  searchInput.addEventListener("keydown", (event) => {
    const indexDelta = INDEX_DELTA_BY_KEY[event.key];
    if (event.key === "Escape") searchInput.blur();
    if (!indexDelta) return;
    event.preventDefault();
    selectMatch(Math.max(NO_SELECTION, Math.min(selectedIndex + indexDelta, matchUrls.length - 1)));
  });
  searchForm.addEventListener("submit", (event) => {
    event.preventDefault();
    const subject = searchInput.value.trim();
    const exactIndex = [...matchList.children].findIndex((option) => option.firstChild.data === subject);
    if (subject) openResult(matchUrls[selectedIndex] ?? matchUrls[exactIndex] ?? buildPageUrl("subject", { subject }));
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.closest("input, select, dialog")) return;
    event.preventDefault();
    searchInput.focus();
  });
}
