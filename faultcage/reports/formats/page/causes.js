// The failures grouped by root cause, largest group first.
const CAUSES_PER_PAGE = 10;
const MAX_OTHER_TESTS_PER_CAUSE = 8;

function getExpandedGroupIds() {
  return new Set(getStateValue("open").split(",").filter(Boolean));
}

function toggleGroup(groupId) {
  const expandedIds = getExpandedGroupIds();
  if (expandedIds.has(groupId)) {
    expandedIds.delete(groupId);
  } else {
    expandedIds.add(groupId);
  }
  updateState({ open: [...expandedIds].join(",") });
}

function createGroupSummary(group) {
  const outcomeIndices = new Set(group.tests.map(rowIndex => data.rows[rowIndex][OUTCOME]));
  const outcomeTags = [...outcomeIndices].sort((a, b) => a - b).map(createOutcomeTag);
  const title = createElement("span", "title", group.title);
  const traits = createElement("span", "muted", group.traits);
  return createElement(
    "summary",
    "",
    createElement("b", "", formatCount(group.tests.length, "test")),
    createElement("span", "cause-description", title, traits),
    createElement("span", "tags", ...outcomeTags),
  );
}

// Create the expanded part of a group: the values behind each *, the evidence of one example, and links to the other tests.
function createGroupBody({ id: groupId, tests: rowIndices, example: exampleRowIndex, values: valueLines }) {
  const exampleLine = createElement("p", "", createTestLink(exampleRowIndex));
  if (rowIndices.length > 1) exampleLine.prepend("Shortest example: ");
  const otherRowIndices = rowIndices.filter(rowIndex => rowIndex !== exampleRowIndex);
  const listItems = otherRowIndices
    .slice(0, MAX_OTHER_TESTS_PER_CAUSE)
    .map(rowIndex => createElement("li", "", createTestLink(rowIndex)));
  const tableLink = createTableLink({ group: groupId }, `Show ${formatCount(rowIndices.length, "test")} in the table`);
  return createElement(
    "div",
    "evidence",
    ...valueLines.map(line => createElement("p", "values", line)),
    exampleLine,
    ...createEvidenceBlocks(exampleRowIndex),
    createElement("ul", "", ...listItems),
    createElement("p", "", tableLink, createElement("span", "muted", ` Group ${groupId}`)),
  );
}

// Expand or collapse `details` according to the state. The body of `group` is created when it is first expanded.
function updateGroupExpansion(details, group) {
  details.open = getExpandedGroupIds().has(group.id);
  const hasBody = details.children.length > 1;
  if (details.open && !hasBody) details.append(createGroupBody(group));
}

function showCauses() {
  if (!data.groups.length) return;
  const detailsByGroup = new Map();

  function renderGroup(group) {
    const summary = createGroupSummary(group);
    summary.onclick = event => {
      event.preventDefault();
      toggleGroup(group.id);
    };
    const details = createElement("details", "", summary);
    detailsByGroup.set(group, details);
    updateGroupExpansion(details, group);
    return details;
  }

  const panel = findElement("#causes .panel");
  const container = panel.appendChild(createElement("div"));
  const setGroups = createPager(panel, container, "causes", CAUSES_PER_PAGE, renderGroup);
  setGroups(data.groups);
  watchState(["open"], () => detailsByGroup.forEach(updateGroupExpansion));
  registerScrollTarget(["causes"], () => findElement("#causes"));
  registerScrollTarget(["open"], () => {
    const lastOpenedId = [...getExpandedGroupIds()].at(-1);
    return detailsByGroup.get(data.groups.find(group => group.id === lastOpenedId));
  });
}
