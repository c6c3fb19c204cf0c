"use strict";
// Shared by every part of the page: the report data, the view state, and common controls.
// Text from a test reaches the page only as a text node, through `createElement`, or as canvas pixels.
const data = JSON.parse(document.getElementById("data").textContent);
// Column indices in `data.rows`. OUTCOME, DEVICE and GROUP index `data.outcomes`, `data.devices` and `data.groups`.
const [NAME, OUTCOME, CAUSE, SECONDS, ATTEMPTS, DEVICE, REASON, GROUP] = Array(8).keys();

function findElement(selector) {
  return document.querySelector(selector);
}

function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function createOutcomeTag(outcomeIndex) {
  const outcome = data.outcomes[outcomeIndex];
  return createElement("span", `tag ${outcome}`, outcome);
}

function clampNumber(value, minimum, maximum) {
  return Math.max(minimum, Math.min(maximum, value));
}

function truncateText(text, maxLength) {
  if (text.length <= maxLength) return text;
  return `${text.slice(0, maxLength)}\u2026`;
}

function formatCount(count, noun) {
  if (count === 1) return `1 ${noun}`;
  return `${count} ${noun}s`;
}

function formatDuration(totalSeconds) {
  if (totalSeconds < 120) return `${Number(totalSeconds.toFixed(3))} s`;
  const hours = Math.floor(totalSeconds / 3600);
  const minutes = Math.floor(totalSeconds / 60) % 60;
  const seconds = Number((totalSeconds % 60).toFixed(3));
  const parts = [];
  if (hours) parts.push(`${hours} h`);
  if (minutes) parts.push(`${minutes} min`);
  if (seconds) parts.push(`${seconds} s`);
  return parts.join(" ");
}

// A search term that starts with a dtype, and the prefixes that turn one dtype into another, as float16 into bfloat16.
const LEADING_DTYPE = /^[bcqu]?(?:int|float|half|fp?\d)/;
const TRAILING_DTYPE_PREFIX = /(?:(?<![A-Za-z])(?:[bcqu]|qu)|[BCQU]u?)$/;

// Return true if the dtype that a search found at `index` of `text` is the dtype that the text names there.
function isEntireDtype(text, index) {
  const precedingText = text.slice(Math.max(0, index - 3), index);
  // In `testSubFloat16`, the `b` belongs to the preceding word.
  const startsInPrecedingWord = /[A-Za-z]$/.test(precedingText) && /^[a-z][A-Z]/.test(text.slice(index, index + 2));
  return !startsInPrecedingWord && !TRAILING_DTYPE_PREFIX.test(precedingText);
}

// Return a function that tells whether a text contains the lower-case `term`, in any case.
function createTermMatcher(term) {
  const source = term.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  if (!LEADING_DTYPE.test(term)) {
    const pattern = new RegExp(source, "i");
    return text => pattern.test(text);
  }
  const pattern = new RegExp(source, "gi");
  return text => [...text.matchAll(pattern)].some(match => isEntireDtype(text, match.index));
}

// The entire view state is in the URL fragment. A control never modifies the page directly: it calls `updateState`,
// and the parts that called `watchState` on those keys render again. A reload, the Back button and a pasted link
// therefore all show the same view.
const stateListeners = [];
// The state of a history entry that has been shown. The browser restores the scroll position of such an entry.
const VISITED = "visited";
// For each state key, a function that returns the element that the key controls.
const elementFindersByStateKey = new Map();

function readState() {
  return new URLSearchParams(location.hash.slice(1));
}

function getStateValue(key) {
  return readState().get(key) ?? "";
}

// Return the URL fragment for `parameters` with `changes` applied. An empty value removes its key.
// The key that changed last comes last, so that a link identifies the section that its sender was using.
function buildFragment(changes, parameters = new URLSearchParams()) {
  for (const [key, value] of Object.entries(changes)) {
    if (parameters.get(key) === String(value)) continue;
    parameters.delete(key);
    if (value) parameters.set(key, value);
  }
  return `#${parameters}`;
}

function notifyStateListeners() {
  for (const listener of stateListeners) listener();
}

// Apply `changes` to the state. With `replaceHistoryEntry`, add no entry to the browser's history.
function updateState(changes, replaceHistoryEntry = false) {
  const fragment = buildFragment(changes, readState());
  if (fragment !== `#${readState()}`) {
    if (replaceHistoryEntry) {
      history.replaceState(VISITED, "", fragment);
    } else {
      history.pushState(VISITED, "", fragment);
    }
  }
  notifyStateListeners();
}

// Call `render` with the values of `keys`, now and whenever one of them changes.
function watchState(keys, render) {
  let renderedValues;
  function renderIfChanged() {
    const values = keys.map(getStateValue);
    const serializedValues = JSON.stringify(values);
    if (serializedValues === renderedValues) return;
    renderedValues = serializedValues;
    render(...values);
  }
  stateListeners.push(renderIfChanged);
  renderIfChanged();
}

// Make a link that ends in one of the state `keys` scroll to the element that `findTarget` returns.
function registerScrollTarget(keys, findTarget) {
  for (const key of keys) elementFindersByStateKey.set(key, findTarget);
}

// If the current URL was just opened from a link, scroll to the part of the page that it selects.
function scrollToLinkedView() {
  if (history.state === VISITED) return;
  history.replaceState(VISITED, "");
  const lastKey = [...readState().keys()].findLast(key => elementFindersByStateKey.has(key));
  const target = elementFindersByStateKey.get(lastKey)?.();
  target?.scrollIntoView();
  target?.querySelector("h2, summary")?.focus({ preventScroll: true });
}

addEventListener("hashchange", () => {
  notifyStateListeners();
  scrollToLinkedView();
});

// Create a link that applies `changes` to the current state and then calls `afterClick`.
// When it is copied or opened in a new tab, its URL contains only `changes`.
function createStateLink(changes, children, afterClick) {
  const anchor = createElement("a", "", ...children);
  anchor.href = buildFragment(changes);
  anchor.onclick = event => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    updateState(changes);
    afterClick?.();
  };
  return anchor;
}

// Bind `input` to the state key `key`. Typing clears `pageKey`, and consecutive keystrokes share one history entry.
function bindSearchInput(input, key, pageKey) {
  let fragmentAfterLastInput = null;
  input.oninput = () => {
    const isSameSearch = fragmentAfterLastInput === location.hash;
    updateState({ [key]: input.value, [pageKey]: "" }, isSameSearch);
    fragmentAfterLastInput = location.hash;
  };
  watchState([key], text => {
    if (input.value !== text) input.value = text;
  });
}

// Show one page of a list in `container`, and append paging controls to `panel`. The page number is stored under the
// state key `pageKey`. Return the function that sets the list.
function createPager(panel, container, pageKey, pageSize, renderItem) {
  const previousButton = createElement("button", "", "Previous");
  const nextButton = createElement("button", "", "Next");
  const rangeLabel = createElement("span", "muted");
  const controls = createElement("p", "controls pager", previousButton, nextButton, rangeLabel);
  panel.append(controls);
  let items = [];
  let pageNumber;
  let pageCount;

  function renderPage() {
    pageCount = Math.max(1, Math.ceil(items.length / pageSize));
    pageNumber = clampNumber(parseInt(getStateValue(pageKey)) || 1, 1, pageCount);
    const startIndex = (pageNumber - 1) * pageSize;
    const endIndex = Math.min(pageNumber * pageSize, items.length);
    container.replaceChildren(...items.slice(startIndex, endIndex).map(renderItem));
    rangeLabel.textContent = `${startIndex + 1} to ${endIndex} of ${items.length}`;
    // The `disabled` property would make the button lose the keyboard focus.
    previousButton.ariaDisabled = pageNumber === 1;
    nextButton.ariaDisabled = pageNumber === pageCount;
    controls.hidden = pageCount === 1;
  }

  function goToPage(targetPage) {
    if (targetPage < 1 || targetPage > pageCount) return;
    if (targetPage === 1) {
      updateState({ [pageKey]: "" });
    } else {
      updateState({ [pageKey]: targetPage });
    }
    // The buttons are below the list, and reading continues at its top.
    if (panel.getBoundingClientRect().top < 0) panel.scrollIntoView();
  }

  function setItems(newItems) {
    items = newItems;
    renderPage();
  }

  previousButton.onclick = () => goToPage(pageNumber - 1);
  nextButton.onclick = () => goToPage(pageNumber + 1);
  watchState([pageKey], renderPage);
  return setItems;
}
