// Making elements. A string child always becomes a text node, which is what keeps hostile names harmless.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string>} attributes @param {(Node | string)[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * A button that keeps the keyboard's focus, by its key, when the page is drawn again.
 * @param {string} key @param {() => void} action @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function button(key, action, attributes, ...children) {
  const made = element("button", { type: "button", "data-key": key, ...attributes }, ...children);
  made.addEventListener("click", action);
  return made;
}

/** What the Tab key can reach. @param {Element} within @returns {HTMLElement[]} */
function stops(within) {
  return Array.from(within.querySelectorAll("button:enabled:not([tabindex='-1']), select, input, canvas"));
}

/**
 * Draws, and gives the keyboard's focus back to the control that had it. If that is gone or disabled, the focus goes to
 * the one that has taken its place.
 * @param {() => void} draw
 */
export function keepingFocus(draw) {
  const active = document.activeElement;
  if (!(active instanceof HTMLElement) || active === document.body) return draw();
  const places = [];
  for (let around = active.parentElement; around; around = around.parentElement) {
    places.push({ around, index: Math.max(0, stops(around).indexOf(active)) });
  }
  draw();
  if (active.isConnected && !active.matches(":disabled")) return;
  const key = active.dataset.key;
  let next = key ? document.querySelector(`[data-key="${CSS.escape(key)}"]`) : null;
  for (const { around, index } of places.filter((place) => place.around.isConnected)) {
    next ??= stops(around).at(Math.min(index, stops(around).length - 1)) ?? null;
  }
  if (next instanceof HTMLElement) next.focus({ preventScroll: true });
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id @param {new () => Kind} kind
 */
export function typed(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page lacks #${id}`);
  return found;
}

/** @param {string} id */
export function part(id) {
  return typed(id, HTMLElement);
}
