// One test: the link to it, its evidence, and the dialog that shows its details.
const firstRowIndexByName = new Map(data.rows.map((row, rowIndex) => [row[NAME], rowIndex]).reverse());

// Return the state that opens row `rowIndex`. The name alone is preferred, because it also works in the page of another
// run. Only a stress run has duplicate names, and therefore needs the row index.
function buildTestState(rowIndex) {
  const name = data.rows[rowIndex][NAME];
  if (firstRowIndexByName.get(name) === rowIndex) return { test: name, row: "" };
  return { test: name, row: rowIndex };
}

function createTestLink(rowIndex, content = createElement("span", "name", data.rows[rowIndex][NAME])) {
  return createStateLink(buildTestState(rowIndex), [content]);
}

function createTextBlock(title, text, ...controls) {
  const textElement = Object.assign(createElement("pre", "", text), { tabIndex: 0, ariaLabel: title, role: "group" });
  return createElement("div", "block", createElement("p", "muted", title, ...controls), textElement);
}

function createCommandBlock(command) {
  const copyButton = Object.assign(createElement("button", "copy", "Copy"), { ariaLive: "polite" });
  const block = createTextBlock("To reproduce", command, copyButton);
  copyButton.onclick = () => {
    getSelection().selectAllChildren(block.lastChild);
    // Unlike navigator.clipboard, execCommand also works when a CI server serves the page over plain HTTP.
    if (document.execCommand("copy")) {
      copyButton.textContent = "Copied";
    } else {
      copyButton.textContent = "Selected";
    }
  };
  copyButton.onblur = () => {
    copyButton.textContent = "Copy";
  };
  return block;
}

// Return the text to show for `logExcerpt`, which is null if the page omits it.
function formatLogExcerpt(logExcerpt) {
  if (logExcerpt === null) return "[omitted to limit the size of this page]";
  return logExcerpt?.trimEnd() || "[no output]";
}

function createEvidenceBlocks(rowIndex) {
  const [kernelLog, command, logPath, logExcerpt, gpuKernelName] = data.evidence[rowIndex] ?? [];
  const reason = data.rows[rowIndex][REASON];
  const blocks = [];
  if (reason) blocks.push(createTextBlock("Reason", reason));
  if (gpuKernelName) blocks.push(createTextBlock("GPU kernel", gpuKernelName));
  if (kernelLog) blocks.push(createTextBlock("Kernel log", kernelLog));
  if (command) blocks.push(createCommandBlock(command));
  if (logPath) blocks.push(createTextBlock(logPath, formatLogExcerpt(logExcerpt)));
  return blocks;
}

function describeBar(bar) {
  let description = `held the device for ${formatDuration(bar[BAR_END] - bar[BAR_START])}`;
  if (bar[BAR_RERUN_REASON]) description += `; did not count (${bar[BAR_RERUN_REASON]})`;
  return description;
}

// Create one list item for each attempt of row `rowIndex`, in order of start time.
function createAttemptItems(rowIndex) {
  // An attempt on several devices has a bar in each device's lane, and these bars have the same start time.
  const attemptsByStartTime = new Map();
  for (const lane of data.timeline.lanes) {
    for (const bar of lane.bars) {
      if (bar[BAR_ROW_INDEX] !== rowIndex) continue;
      const previousLabels = attemptsByStartTime.get(bar[BAR_START])?.deviceLabels ?? [];
      attemptsByStartTime.set(bar[BAR_START], { bar, deviceLabels: [...previousLabels, lane.label] });
    }
  }
  const attempts = [...attemptsByStartTime.values()].sort((a, b) => a.bar[BAR_START] - b.bar[BAR_START]);
  return attempts.map(({ bar, deviceLabels }) => {
    const outcomeTag = createOutcomeTag(data.outcomes.indexOf(bar[BAR_OUTCOME]));
    return createElement("li", "", outcomeTag, ` on ${deviceLabels.join(", ")}, ${describeBar(bar)}`);
  });
}

// Create the elements of the dialog's body for row `rowIndex`.
function createTestDetails(rowIndex) {
  const row = data.rows[rowIndex];
  const summaryParts = [];
  if (row[CAUSE]) summaryParts.push(row[CAUSE]);
  if (row[SECONDS] !== null) summaryParts.push(`ran for ${formatDuration(row[SECONDS])}`);
  const elements = [createElement("p", "", createOutcomeTag(row[OUTCOME]), ` ${summaryParts.join(", ")}`)];

  const group = data.groups[row[GROUP]];
  if (group) {
    const groupLink = createTableLink({ group: group.id }, group.title);
    elements.push(createElement("p", "", "Cause: ", groupLink, ` (${formatCount(group.tests.length, "test")})`));
  }
  const attemptItems = createAttemptItems(rowIndex);
  if (attemptItems.length) {
    const attemptList = createElement("ol", "", ...attemptItems);
    elements.push(createElement("div", "block", createElement("p", "muted", "Attempts"), attemptList));
  }
  const propertyLines = (data.properties[rowIndex] ?? []).map(([name, value]) => `${name}: ${value}`);
  if (propertyLines.length) elements.push(createTextBlock("Properties", propertyLines.join("\n")));
  return [...elements, ...createEvidenceBlocks(rowIndex)];
}

// Return the row index of test `name`, or undefined. `requestedRow`, from the URL, is used only if it has that name.
function findRowIndex(name, requestedRow) {
  if (data.rows[requestedRow]?.[NAME] === name) return Number(requestedRow);
  return firstRowIndexByName.get(name);
}

function closeTestDialog() {
  updateState({ test: "", row: "" });
}

function showTestDialog() {
  const dialog = findElement("dialog");
  findElement("dialog header button").onclick = closeTestDialog;
  dialog.oncancel = closeTestDialog;
  dialog.onmousedown = event => {
    // The target of a click on the backdrop is the dialog itself.
    if (event.target !== dialog) return;
    event.preventDefault();
    closeTestDialog();
  };
  watchState(["test", "row"], (name, requestedRow) => {
    if (!name) {
      dialog.close();
      return;
    }
    findElement("dialog h2").textContent = name;
    const rowIndex = findRowIndex(name, requestedRow);
    if (rowIndex === undefined) {
      findElement("#details").replaceChildren("This run has no such test.");
    } else {
      findElement("#details").replaceChildren(...createTestDetails(rowIndex));
    }
    dialog.showModal();
    dialog.scrollTop = 0;
  });
}
