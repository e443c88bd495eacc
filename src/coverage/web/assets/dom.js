// Builds and updates DOM elements. Only nodes and text are appended, so no name in the ledger is parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const FOCUSABLE_SELECTOR = "a[href], button, input, select, summary, [tabindex]";

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((property) => element.style.setProperty(...property));
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
}

function buildElement(createElement, selector, content) {
  const [tag, ...classNames] = selector.split(".");
  const element = createElement(tag || "div");
  const hasAttributes = content[0]?.constructor === Object;
  if (hasAttributes) setAttributes(element, content[0]);
  const children = content.slice(hasAttributes ? 1 : 0).flat(Infinity);
  element.append(...children.filter((child) => child != null && child !== false));
  if (classNames.some(Boolean)) element.classList.add(...classNames.filter(Boolean));
  return element;
}

/**
 * Returns an HTML element, by the hyperscript convention: `h("p.dim", {title}, "text", child)`.
 * The attributes are optional. A child that is null or false is omitted.
 */
export const h = (selector, ...content) => buildElement((tag) => document.createElement(tag), selector, content);

/** Returns an SVG element. The arguments are those of `h`. */
export const createSvg = (selector, ...content) =>
  buildElement((tag) => document.createElementNS(SVG_NAMESPACE, tag), selector, content);

export const getElement = (id) => document.getElementById(id);

/** Returns a string that identifies a focusable `element` across renders. */
const getFocusKey = (element) =>
  element.getAttribute("aria-label") ?? element.getAttribute("href") ?? (element.name || element.textContent);

/**
 * Makes `children` the children of `parent`, and preserves the keyboard focus.
 * An old child that equals its replacement is kept, unless `replaceEqualNodes` is set. Set it after a navigation, since
 * equal nodes then have different event listeners.
 */
export function updateChildren(parent, children, replaceEqualNodes = false) {
  const focusKey = parent.contains(document.activeElement) && getFocusKey(document.activeElement);
  const oldChildren = [...parent.childNodes];
  children.forEach((child, index) => {
    const oldChild = oldChildren[index];
    if (!oldChild) parent.append(child);
    else if (replaceEqualNodes ? child !== oldChild : !child.isEqualNode(oldChild)) oldChild.replaceWith(child);
  });
  oldChildren.slice(children.length).forEach((child) => child.remove());
  if (focusKey && !parent.contains(document.activeElement)) {
    const candidates = [...parent.querySelectorAll(FOCUSABLE_SELECTOR)];
    candidates.find((element) => getFocusKey(element) === focusKey)?.focus({ preventScroll: true });
  }
}

/** Returns whether the viewport is narrower than the stylesheets' phone breakpoint. */
export const isNarrowViewport = () => innerWidth < 700;
