// The table of all tests, with its filters and sorting.
const TESTS_PER_PAGE = 100;
const MAX_REASON_LENGTH = 160;
const CLEARED_FILTERS = { q: "", outcome: "", group: "", page: "", test: "", row: "" };

function focusTable() {
  findElement("#tests").scrollIntoView();
  findElement("#tests h2").focus({ preventScroll: true });
}

// Create a link that shows the table with only the state keys in `filter` applied.
function createTableLink(filter, text) {
  return createStateLink({ ...CLEARED_FILTERS, ...filter }, [text], focusTable);
}

function formatDevices(row) {
  return data.devices[row[DEVICE]].join(", ");
}

// Return true if `deviceName` names one of `labels`. On a cluster a label starts with its host, which is optional.
function matchesDeviceLabel(deviceName, labels) {
  return labels.some(label => ` ${label.toLowerCase()}`.endsWith(` ${deviceName}`));
}

// Return how many of the leading `tokens` form a device name (3 with its host, 2 without), or 0.
function countDeviceTokens(tokens) {
  for (const tokenCount of [3, 2]) {
    if (tokenCount > tokens.length) continue;
    const deviceName = tokens.slice(0, tokenCount).join(" ");
    if (data.devices.some(labels => matchesDeviceLabel(deviceName, labels))) return tokenCount;
  }
  return 0;
}

// Split `searchText` into device names and outcome names, which match exactly, and terms to search for in the text.
// A quoted token is always a term.
function parseSearch(searchText) {
  const tokens = searchText.toLowerCase().match(/"[^"]*"?|\S+/g) ?? [];
  const devices = [];
  const otherTokens = [];
  while (tokens.length) {
    const deviceTokenCount = countDeviceTokens(tokens);
    if (deviceTokenCount > 0) {
      devices.push(tokens.splice(0, deviceTokenCount).join(" "));
    } else {
      otherTokens.push(tokens.shift());
    }
  }
  // Among other words, as in "CUDA error", an outcome name that is also an English word is only text.
  const hasOnlyOutcomes = otherTokens.every(token => data.outcomes.includes(token));
  const isOutcome = token => data.outcomes.includes(token) && (hasOnlyOutcomes || token.includes("_"));
  const terms = otherTokens.filter(token => !isOutcome(token)).map(token => token.replace(/^"|"$/g, ""));
  return { devices, outcomes: otherTokens.filter(isOutcome), terms };
}

let cachedSearchableTexts;

// Return the text that a search covers, for each row. It is built on first use.
function getSearchableTexts() {
  cachedSearchableTexts ??= data.rows.map(row => {
    const group = data.groups[row[GROUP]];
    return [row[NAME], row[CAUSE], row[REASON], group?.id, group?.title].join("\n");
  });
  return cachedSearchableTexts;
}

// Return the `rowIndices` whose text has `terms`: as one phrase if any row has that, and otherwise in any order.
function filterByTerms(rowIndices, terms) {
  if (!terms.length) return rowIndices;
  const texts = getSearchableTexts();
  const matchesPhrase = createTermMatcher(terms.join(" "));
  if (terms.length === 1) {
    // A single term can also be a host, or part of a device name.
    const isDeviceMatch = data.devices.map(labels => labels.some(matchesPhrase));
    return rowIndices.filter(rowIndex => matchesPhrase(texts[rowIndex]) || isDeviceMatch[data.rows[rowIndex][DEVICE]]);
  }
  if (texts.some(matchesPhrase)) return rowIndices.filter(rowIndex => matchesPhrase(texts[rowIndex]));
  const termMatchers = terms.map(createTermMatcher);
  return rowIndices.filter(rowIndex => termMatchers.every(matchesTerm => matchesTerm(texts[rowIndex])));
}

function getSortKey(row, columnIndex) {
  if (columnIndex === DEVICE) return formatDevices(row).toLowerCase();
  const value = row[columnIndex];
  if (typeof value === "string") return value.toLowerCase();
  return value ?? -1;
}

// Return all row indices, sorted by column `columnIndex`. Ties, or all rows if it is -1, keep their original order.
function sortRowIndices(columnIndex, isDescending) {
  const rowIndices = [...data.rows.keys()];
  if (columnIndex < 0) return rowIndices;
  const sortKeys = data.rows.map(row => getSortKey(row, columnIndex));
  let sign = 1;
  if (isDescending) sign = -1;
  return rowIndices.sort((a, b) => {
    if (sortKeys[a] < sortKeys[b]) return -sign;
    if (sortKeys[a] > sortKeys[b]) return sign;
    return a - b;
  });
}

// Return the `rowIndices` that match `search`, and `selectedOutcome` and `groupId` unless these are empty.
function filterRowIndices(rowIndices, search, selectedOutcome, groupId) {
  const isOutcomeIncluded = data.outcomes.map((outcome, outcomeIndex) => {
    if (search.outcomes.length && !search.outcomes.includes(outcome)) return false;
    if (selectedOutcome === "failing") return data.failing[outcomeIndex];
    return !selectedOutcome || outcome === selectedOutcome;
  });
  const isDeviceIncluded = data.devices.map(labels => {
    if (!search.devices.length) return true;
    return search.devices.some(deviceName => matchesDeviceLabel(deviceName, labels));
  });
  const groupIndex = data.groups.findIndex(group => group.id === groupId);
  const selectedRowIndices = rowIndices.filter(rowIndex => {
    const row = data.rows[rowIndex];
    if (!isOutcomeIncluded[row[OUTCOME]] || !isDeviceIncluded[row[DEVICE]]) return false;
    return !groupId || row[GROUP] === groupIndex;
  });
  return filterByTerms(selectedRowIndices, search.terms);
}

// Return the status line for the rows in `rowIndices`, such as "3 of 40 tests on cuda 1, 2 failing".
function describeMatches(rowIndices, search, groupId, isFiltered) {
  let description = formatCount(data.rows.length, "test");
  if (isFiltered) description = `${rowIndices.length} of ${description}`;
  if (search.devices.length) description += ` on ${search.devices.join(" or ")}`;
  if (search.outcomes.length) description += ` with the outcome ${search.outcomes.join(" or ")}`;
  if (groupId) {
    const group = data.groups.find(candidate => candidate.id === groupId);
    description += ` with the cause ${group?.title ?? groupId}`;
  }
  const failingCount = rowIndices.filter(rowIndex => data.failing[data.rows[rowIndex][OUTCOME]]).length;
  return `${description}, ${failingCount} failing`;
}

function createTestRow(rowIndex, headers) {
  const row = data.rows[rowIndex];
  const contents = [
    createTestLink(rowIndex),
    createOutcomeTag(row[OUTCOME]),
    row[CAUSE],
    row[SECONDS]?.toFixed(3) ?? "",
    row[ATTEMPTS],
    formatDevices(row),
    truncateText(row[REASON], MAX_REASON_LENGTH),
  ];
  const cells = contents.map((content, columnIndex) =>
    createElement("td", `column-${headers[columnIndex].dataset.key}`, content),
  );
  return createElement("tr", "", ...cells);
}

// Sort by the column of `header`, or reverse the order if it is already sorted. Numbers start in descending order.
function toggleSort(header, columnIndex) {
  let isDescending = columnIndex === SECONDS || columnIndex === ATTEMPTS;
  if (header.ariaSort) isDescending = header.ariaSort === "ascending";
  let sort = header.dataset.key;
  if (isDescending) sort = `-${sort}`;
  updateState({ sort, page: "" });
}

function markSortedHeader(headers, columnIndex, isDescending) {
  for (const header of headers) header.ariaSort = null;
  if (columnIndex < 0) return;
  if (isDescending) {
    headers[columnIndex].ariaSort = "descending";
  } else {
    headers[columnIndex].ariaSort = "ascending";
  }
}

function showTestTable() {
  const searchInput = findElement("#tests input");
  const outcomeSelect = findElement("#tests select");
  const clearButton = findElement("#clear");
  const headers = [...document.querySelectorAll("#tests th")];
  const setRowIndices = createPager(
    findElement("#tests .panel"),
    findElement("#tests tbody"),
    "page",
    TESTS_PER_PAGE,
    rowIndex => createTestRow(rowIndex, headers),
  );

  let sortedRowIndices;
  watchState(["sort"], sort => {
    const isDescending = sort.startsWith("-");
    const columnIndex = headers.findIndex(header => header.dataset.key === sort.replace(/^-/, ""));
    markSortedHeader(headers, columnIndex, isDescending);
    sortedRowIndices = sortRowIndices(columnIndex, isDescending);
  });

  watchState(["q", "outcome", "group", "sort"], (searchText, selectedOutcome, groupId) => {
    outcomeSelect.value = selectedOutcome;
    // A link may name an outcome that no test has in this run.
    if (outcomeSelect.selectedIndex < 0) outcomeSelect.add(new Option(selectedOutcome, selectedOutcome, false, true));
    const search = parseSearch(searchText);
    const matchingRowIndices = filterRowIndices(sortedRowIndices, search, selectedOutcome, groupId);
    const isFiltered = Boolean(searchText || selectedOutcome || groupId);
    findElement("#matches").textContent = describeMatches(matchingRowIndices, search, groupId, isFiltered);
    clearButton.hidden = !isFiltered;
    setRowIndices(matchingRowIndices);
  });

  registerScrollTarget(["q", "outcome", "group", "sort", "page"], () => findElement("#tests"));
  bindSearchInput(searchInput, "q", "page");
  outcomeSelect.onchange = () => updateState({ outcome: outcomeSelect.value, page: "" });
  clearButton.onclick = () => {
    updateState(CLEARED_FILTERS);
    searchInput.focus();
  };
  for (const [columnIndex, header] of headers.entries()) header.onclick = () => toggleSort(header, columnIndex);
  for (const totalButton of document.querySelectorAll("#totals button")) {
    totalButton.onclick = () => {
      updateState({ ...CLEARED_FILTERS, outcome: totalButton.value });
      focusTable();
    };
  }
}
