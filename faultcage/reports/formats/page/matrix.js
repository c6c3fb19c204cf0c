// Outcome matrices. A row is `[name, cells]`. A cell is null, or `[outcomeIndex, rowIndex]`, where `rowIndex` is the
// test in `data.rows` that the cell links to, or null.
const MATRIX_ROWS_PER_PAGE = 15;

function getOutcomeIndices(cells) {
  return cells.filter(Boolean).map(([outcomeIndex]) => outcomeIndex);
}

function hasFailure([, cells]) {
  return getOutcomeIndices(cells).some(outcomeIndex => data.failing[outcomeIndex]);
}

function hasDifference([, cells]) {
  return new Set(getOutcomeIndices(cells)).size > 1;
}

// Create the cell that gives the number of failing outcomes in `cells`.
function createTotalCell(cells) {
  const outcomeIndices = getOutcomeIndices(cells);
  const failingCount = outcomeIndices.filter(outcomeIndex => data.failing[outcomeIndex]).length;
  const element = createElement("td", "total", `${failingCount} of ${outcomeIndices.length}`);
  if (failingCount === 0) element.classList.add("muted");
  return element;
}

function createOutcomeCell(rowName, columnName, cell) {
  if (!cell) return createElement("td");
  const [outcomeIndex, rowIndex] = cell;
  const outcomeTag = createOutcomeTag(outcomeIndex);
  if (rowIndex === null) return createElement("td", "", outcomeTag);
  const link = createTestLink(rowIndex, outcomeTag);
  link.ariaLabel = `${rowName}, ${columnName}: ${data.outcomes[outcomeIndex]}`;
  return createElement("td", "", link);
}

function createMatrixRow([name, cells], columns) {
  const outcomeCells = cells.map((cell, columnIndex) => createOutcomeCell(name, columns[columnIndex], cell));
  return createElement("tr", "", createElement("td", "name", name), ...outcomeCells, createTotalCell(cells));
}

function createMatrixHeader(columns, rows) {
  const headings = ["test", ...columns, "failing"].map(heading => createElement("th", "", heading));
  const columnTotals = columns.map((_, columnIndex) => createTotalCell(rows.map(([, cells]) => cells[columnIndex])));
  const overallTotal = createTotalCell(rows.flatMap(([, cells]) => cells));
  const totalsHeading = createElement("th", "", "failing, of all rows");
  const totalsRow = createElement("tr", "totals", totalsHeading, ...columnTotals, overallTotal);
  return createElement("thead", "", createElement("tr", "", ...headings), totalsRow);
}

function showMatrix({ title, key: searchKey, columns, rows }) {
  const pageKey = `${searchKey}-page`;
  const showAllKey = `${searchKey}-all`;
  const nonFailingRows = rows.filter(row => !hasFailure(row));
  const notableRows = [...rows.filter(hasFailure), ...nonFailingRows.filter(hasDifference)];
  const sortedRows = [...notableRows, ...nonFailingRows.filter(row => !hasDifference(row))];
  const searchInput = Object.assign(createElement("input"), {
    type: "search",
    placeholder: "Filter by name",
    autocomplete: "off",
    ariaLabel: `Filter: ${title}`,
  });
  const notableOnlyCheckbox = Object.assign(createElement("input"), {
    type: "checkbox",
    autocomplete: "off",
    disabled: notableRows.length === 0,
  });
  const rowCountLabel = Object.assign(createElement("span", "muted"), { role: "status" });

  const tableBody = createElement("tbody");
  const table = createElement("table", "", createMatrixHeader(columns, rows), tableBody);
  const panel = createElement("div", "panel", table);
  const setRows = createPager(panel, tableBody, pageKey, MATRIX_ROWS_PER_PAGE, row => createMatrixRow(row, columns));

  bindSearchInput(searchInput, searchKey, pageKey);
  notableOnlyCheckbox.onchange = () => {
    const changes = { [showAllKey]: "1", [pageKey]: "" };
    if (notableOnlyCheckbox.checked) changes[showAllKey] = "";
    updateState(changes);
  };
  watchState([searchKey, showAllKey], (searchText, showAll) => {
    notableOnlyCheckbox.checked = !showAll && notableRows.length > 0;
    let candidateRows = sortedRows;
    if (notableOnlyCheckbox.checked) candidateRows = notableRows;
    const termMatchers = searchText.toLowerCase().split(/\s+/).map(createTermMatcher);
    const matchingRows = candidateRows.filter(([name]) => termMatchers.every(matchesTerm => matchesTerm(name)));
    rowCountLabel.textContent = `${matchingRows.length} of ${formatCount(rows.length, "row")}`;
    setRows(matchingRows);
  });

  const checkboxLabel = createElement("label", "", notableOnlyCheckbox, " only rows that fail or differ");
  const controls = createElement("p", "controls", searchInput, checkboxLabel, rowCountLabel);
  const heading = Object.assign(createElement("h2", "", title), { tabIndex: -1 });
  const section = findElement("#matrices").appendChild(createElement("section", "", heading, controls, panel));
  registerScrollTarget([searchKey, pageKey, showAllKey], () => section);
}
