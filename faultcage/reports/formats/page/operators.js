// The operators that are missing, lack a dtype or fall back to the CPU, most tests first.
const OPERATORS_PER_PAGE = 10;
const TESTS_PER_OPERATOR = 100;

function createOperatorBody(rowIndices) {
  const listItems = rowIndices
    .slice(0, TESTS_PER_OPERATOR)
    .map(rowIndex => createElement("li", "", createTestLink(rowIndex)));
  const omittedCount = rowIndices.length - listItems.length;
  if (omittedCount) {
    listItems.push(createElement("li", "muted", `and ${omittedCount} more, which runtests operators --json lists`));
  }
  return createElement("div", "evidence", createElement("ul", "", ...listItems));
}

function renderOperator({ name, status, tests: rowIndices }) {
  const summary = createElement(
    "summary",
    "",
    createElement("b", "", formatCount(rowIndices.length, "test")),
    createElement("span", "cause-description", createElement("span", "title", name)),
    createElement("span", "muted", status),
  );
  return createElement("details", "", summary, createOperatorBody(rowIndices));
}

function showOperators() {
  if (!data.operators.length) return;
  const panel = findElement("#operators .panel");
  const container = panel.appendChild(createElement("div"));
  const setOperators = createPager(panel, container, "operators", OPERATORS_PER_PAGE, renderOperator);
  setOperators(data.operators);
}
