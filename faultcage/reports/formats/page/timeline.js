// The timeline: one lane for each device, and one bar for each attempt. It is drawn on a canvas, because a run can have
// too many attempts for DOM elements. Times are in seconds, and coordinates in CSS pixels.

// Field indices of a bar. Attempts that overlap on one device are on different tracks of its lane.
const [BAR_START, BAR_END, BAR_TRACK, BAR_ROW_INDEX, BAR_OUTCOME, BAR_RERUN_REASON] = Array(6).keys();
const MARKER_ROW_HEIGHT = 12;
const MARKER_HALF_WIDTH = 6;
const AXIS_HEIGHT = 26;
const MIN_TICK_SPACING = 70;
const MAX_LANES_AT_FULL_HEIGHT = 24;
const MAX_EVENTS_IN_TOOLTIP = 5;
const FAULT_MARKER = "\u25BC";

// Return the color that the style sheet gives each outcome, keyed by the outcome's name.
function readOutcomeColors() {
  const colors = {};
  for (const outcome of data.outcomes) {
    const sampleElement = findElement("#timeline").appendChild(createElement("i", outcome));
    colors[outcome] = getComputedStyle(sampleElement).getPropertyValue("--outcome-color");
    sampleElement.remove();
  }
  return colors;
}

// Set `trackHeight`, `top`, `height` and `bottom` on each of `lanes`, and return their total height.
function layOutLanes(lanes) {
  let bottomMargin = 4;
  let maxTrackHeight = 18;
  if (lanes.length > MAX_LANES_AT_FULL_HEIGHT) {
    bottomMargin = 2;
    maxTrackHeight = 8;
  }
  let totalHeight = 4;
  for (const lane of lanes) {
    lane.trackHeight = clampNumber(64 / lane.tracks, 2, maxTrackHeight);
    lane.top = totalHeight + MARKER_ROW_HEIGHT;
    lane.height = lane.trackHeight * lane.tracks;
    lane.bottom = lane.top + lane.height + bottomMargin;
    totalHeight = lane.bottom;
  }
  return totalHeight;
}

// Sort the bars of `lanes` so that the most severe are drawn last: thousands of passes must not cover a short failure.
function sortBarsBySeverity(lanes) {
  const indexByOutcome = Object.fromEntries(data.outcomes.map((outcome, outcomeIndex) => [outcome, outcomeIndex]));
  for (const lane of lanes) lane.bars.sort((a, b) => indexByOutcome[b[BAR_OUTCOME]] - indexByOutcome[a[BAR_OUTCOME]]);
}

// Return a round tick interval of at least `minSeconds`: 1, 2 or 5 times a power of ten seconds, minutes or hours.
function chooseTickInterval(minSeconds) {
  let unitSeconds = 1;
  if (minSeconds > 3600) {
    unitSeconds = 3600;
  } else if (minSeconds > 30) {
    unitSeconds = 60;
  }
  const baseInterval = 10 ** Math.floor(Math.log10(minSeconds / unitSeconds)) * unitSeconds;
  const multiplier = [1, 2, 5, 10].find(factor => baseInterval * factor >= minSeconds * 0.999);
  return baseInterval * multiplier;
}

function describeDeviceEvents(events) {
  const lines = events.slice(0, MAX_EVENTS_IN_TOOLTIP).map(([time, eventType, detail]) => {
    let line = `At ${formatDuration(time)}: ${eventType}`;
    if (detail) line += `: ${detail}`;
    return line;
  });
  return lines.join("\n");
}

// Return the fault markers of `lane`, each with its `time` and the `rowIndex` of its test, which may be null.
function collectFaultMarkers(lane) {
  const kernelLogMarkers = lane.events
    .filter(([, eventType]) => eventType === "fault")
    .map(([time, , , rowIndex]) => ({ time, rowIndex }));
  // An attempt that only suffered from another test's fault gets no marker.
  const hasFaulted = bar =>
    bar[BAR_OUTCOME] === "gpu_fault" && data.outcomes[data.rows[bar[BAR_ROW_INDEX]][OUTCOME]] === "gpu_fault";
  const attemptMarkers = lane.bars
    .filter(hasFaulted)
    .map(bar => ({ time: bar[BAR_END], rowIndex: bar[BAR_ROW_INDEX] }));
  return [...kernelLogMarkers, ...attemptMarkers];
}

// Draws the timeline for `visibleRange`, and maps canvas coordinates back to times and attempts.
class TimelineChart {
  constructor(canvas, lanes, pauseTimes, visibleRange) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    this.lanes = lanes;
    this.pauseTimes = pauseTimes;
    this.visibleRange = visibleRange;
    this.colors = readOutcomeColors();
    this.font = `12px ${getComputedStyle(document.body).fontFamily}`;
    this.plotHeight = layOutLanes(lanes);
    // These depend on the canvas's width, and are set by `resizeCanvas`.
    this.plotLeft = 0;
    this.plotWidth = 0;
    sortBarsBySeverity(lanes);
    for (const lane of lanes) lane.faultMarkers = collectFaultMarkers(lane);
  }

  get visibleSeconds() {
    return this.visibleRange.end - this.visibleRange.start;
  }

  timeToX(time) {
    return this.plotLeft + ((time - this.visibleRange.start) / this.visibleSeconds) * this.plotWidth;
  }

  xToTime(x) {
    return this.visibleRange.start + ((x - this.plotLeft) / this.plotWidth) * this.visibleSeconds;
  }

  // Draw the entire chart. `selection`, if present, has the `startX` and `endX` of a drag in progress.
  drawChart(selection) {
    const { context } = this;
    const style = getComputedStyle(this.canvas);
    this.resizeCanvas();
    this.drawLaneLabels(style.color);
    this.drawAxis(style.getPropertyValue("--border"), style.getPropertyValue("--muted-text"));
    this.clipToRectangle(this.plotLeft - 6, 0, this.plotWidth + 26, this.plotHeight + AXIS_HEIGHT);
    for (const lane of this.lanes) {
      for (const [startTime, endTime] of lane.quarantines) this.drawQuarantine(lane, startTime, endTime);
      this.drawBars(lane);
      this.drawDeviceEvents(lane);
    }
    this.drawPauses(style.color);
    if (selection) {
      context.fillStyle = "#5b86b844";
      context.fillRect(selection.startX, 0, selection.endX - selection.startX, this.plotHeight);
    }
  }

  // Size the canvas for the display, which also clears it, and compute the horizontal extent of the plot.
  resizeCanvas() {
    const { canvas, context } = this;
    const canvasHeight = this.plotHeight + AXIS_HEIGHT;
    canvas.style.height = `${canvasHeight}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvasHeight * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = this.font;
    let maxLabelWidth = 0;
    for (const lane of this.lanes) maxLabelWidth = Math.max(maxLabelWidth, context.measureText(lane.label).width);
    this.plotLeft = 26 + Math.min(260, canvas.clientWidth / 4, maxLabelWidth);
    this.plotWidth = canvas.clientWidth - this.plotLeft - 20;
  }

  clipToRectangle(left, top, width, height) {
    const path = new Path2D();
    path.rect(left, top, width, height);
    this.context.clip(path);
  }

  drawLaneLabels(color) {
    this.context.fillStyle = color;
    for (const lane of this.lanes) {
      this.context.fillText(lane.label, 12, (lane.top + lane.bottom) / 2 + 2, this.plotLeft - 22);
    }
  }

  drawAxis(gridColor, labelColor) {
    const { context, visibleRange } = this;
    const interval = chooseTickInterval((this.visibleSeconds * MIN_TICK_SPACING) / this.plotWidth);
    const firstTickIndex = Math.ceil(visibleRange.start / interval);
    context.textAlign = "center";
    for (let tickIndex = firstTickIndex; tickIndex * interval <= visibleRange.end; tickIndex++) {
      const time = tickIndex * interval;
      context.fillStyle = gridColor;
      context.fillRect(Math.round(this.timeToX(time)), 6, 1, this.plotHeight);
      context.fillStyle = labelColor;
      context.fillText(formatDuration(time), this.timeToX(time), this.plotHeight + 19);
    }
  }

  // Draw a hatched area from `startTime` to `endTime`, at least 3 pixels wide.
  drawQuarantine(lane, startTime, endTime) {
    const { context } = this;
    const unclippedLeft = this.timeToX(startTime);
    const unclippedRight = Math.max(this.timeToX(endTime), unclippedLeft + 3);
    const left = Math.max(this.plotLeft, unclippedLeft);
    const right = Math.min(this.plotLeft + this.plotWidth, unclippedRight);
    if (right <= left) return;
    context.fillStyle = `${this.colors.fail}22`;
    context.fillRect(left, lane.top, right - left, lane.height);
    context.save();
    this.clipToRectangle(left, lane.top, right - left, lane.height);
    context.strokeStyle = `${this.colors.fail}99`;
    context.beginPath();
    for (let x = left - lane.height; x < right; x += 7) {
      context.moveTo(x, lane.top + lane.height);
      context.lineTo(x + lane.height, lane.top);
    }
    context.stroke();
    context.restore();
  }

  drawBars(lane) {
    const { context, visibleRange } = this;
    const isDense = lane.bars.length > this.plotWidth;
    let barHeight = lane.trackHeight;
    if (barHeight > 4) barHeight -= 1;
    // Identical narrow bars on the same pixel are drawn only once.
    const drawnNarrowBars = new Set();
    for (const [startTime, endTime, track, , outcome, rerunReason] of lane.bars) {
      if (endTime < visibleRange.start || startTime > visibleRange.end) continue;
      const left = Math.round(this.timeToX(startTime));
      let width = Math.round(this.timeToX(endTime)) - left;
      if (width < 2) {
        const barKey = `${left} ${track} ${outcome} ${rerunReason}`;
        if (drawnNarrowBars.has(barKey)) continue;
        drawnNarrowBars.add(barKey);
      }
      // Leave a gap before the next bar.
      if (width > 3) width -= 1;
      let minWidth = 2;
      if (outcome === "pass" || isDense) minWidth = 1;
      // An attempt that did not count is translucent.
      let color = this.colors[outcome];
      if (rerunReason) color += "66";
      context.fillStyle = color;
      context.fillRect(left, lane.top + track * lane.trackHeight, Math.max(width, minWidth), barHeight);
    }
  }

  drawDeviceEvents(lane) {
    for (const { time } of lane.faultMarkers) {
      this.drawMarker(lane, time, FAULT_MARKER, this.colors.gpu_fault, "center");
    }
    // A failed health probe needs no label: the hatched quarantine area starts there.
    for (const [time, eventType] of lane.events) {
      if (eventType === "recovered") {
        this.drawMarker(lane, time, `   ${eventType}`, this.colors.pass, "left");
      } else if (eventType === "retired") {
        this.drawMarker(lane, time, `   ${eventType}`, this.colors.fail, "left");
      }
    }
  }

  // Draw `text` at `time`, in the marker row above `lane`.
  drawMarker(lane, time, text, color, textAlign) {
    this.context.fillStyle = color;
    this.context.textAlign = textAlign;
    this.context.fillText(text, this.timeToX(time), lane.top - 2);
  }

  drawPauses(color) {
    const { context } = this;
    context.fillStyle = color;
    context.textAlign = "left";
    for (const time of this.pauseTimes) {
      context.fillRect(this.timeToX(time), 2, 1, this.plotHeight + 4);
      context.fillText(" pause", this.timeToX(time), 11);
    }
  }

  // Return the `rowIndex` of the nearest fault marker of `lane` that covers `x`. It is null if there is no such test.
  findFaultedRowAt(lane, x) {
    const getDistance = marker => Math.abs(this.timeToX(marker.time) - x);
    const markers = lane.faultMarkers.filter(marker => getDistance(marker) <= MARKER_HALF_WIDTH);
    return markers.sort((a, b) => getDistance(a) - getDistance(b))[0]?.rowIndex ?? null;
  }

  // Return the `tooltipText` of the item at `x`, `y`, and the `rowIndex` of its test if it is a bar or a fault.
  findItemAt(x, y) {
    const lane = this.lanes.find(candidate => y >= candidate.top - MARKER_ROW_HEIGHT && y < candidate.bottom);
    if (!lane || x < this.plotLeft - 6) return {};
    const containsX = (startTime, endTime, tolerance) =>
      x >= this.timeToX(startTime) - tolerance && x <= this.timeToX(endTime) + tolerance;

    const isInMarkerRow = y < lane.top;
    if (isInMarkerRow) {
      const eventText = describeDeviceEvents(lane.events.filter(([time]) => containsX(time, time, MARKER_HALF_WIDTH)));
      const rowIndex = this.findFaultedRowAt(lane, x);
      if (rowIndex !== null) {
        const row = data.rows[rowIndex];
        return { tooltipText: `${row[NAME]}\n${data.outcomes[row[OUTCOME]]}\n${eventText}`.trimEnd(), rowIndex };
      }
      if (eventText) return { tooltipText: eventText };
    }

    const track = Math.floor((y - lane.top) / lane.trackHeight);
    const findBar = tolerance =>
      lane.bars.findLast(
        bar => (isInMarkerRow || bar[BAR_TRACK] === track) && containsX(bar[BAR_START], bar[BAR_END], tolerance),
      );
    const bar = findBar(0) ?? findBar(4);
    if (bar) {
      const rowIndex = bar[BAR_ROW_INDEX];
      return { tooltipText: `${data.rows[rowIndex][NAME]}\n${bar[BAR_OUTCOME]}, ${describeBar(bar)}`, rowIndex };
    }

    const quarantine = lane.quarantines.find(([startTime, endTime]) => containsX(startTime, endTime, 2));
    if (!quarantine) return {};
    const [quarantineStart, quarantineEnd] = quarantine;
    const quarantineEvents = lane.events.filter(([time]) => time >= quarantineStart && time <= quarantineEnd);
    return { tooltipText: describeDeviceEvents(quarantineEvents) };
  }
}

// Handle the pointer on `chart`: hovering shows a tooltip, clicking opens a test, and dragging zooms.
function bindTimelinePointer(chart) {
  const { canvas } = chart;
  const tooltip = findElement("#tip");
  let dragStartX = null;

  function handlePointerMove(event) {
    if (dragStartX !== null) {
      chart.drawChart({ startX: dragStartX, endX: event.offsetX });
      return;
    }
    const { tooltipText, rowIndex } = chart.findItemAt(event.offsetX, event.offsetY);
    if (rowIndex === undefined) {
      canvas.style.cursor = "";
    } else {
      canvas.style.cursor = "pointer";
    }
    tooltip.hidden = !tooltipText;
    tooltip.textContent = tooltipText;
    tooltip.style.left = `${clampNumber(event.clientX + 12, 0, innerWidth - 480)}px`;
    tooltip.style.top = `${event.clientY + 16}px`;
  }

  function handlePointerRelease(event) {
    const { rowIndex } = chart.findItemAt(event.offsetX, event.offsetY);
    // The tooltip of a marker stays visible after a click: on a touch screen, a tap is the only way to read it.
    if (event.type === "mouseleave" || rowIndex !== undefined) tooltip.hidden = true;
    if (dragStartX === null) return;
    const left = Math.min(dragStartX, event.offsetX);
    const right = Math.max(dragStartX, event.offsetX);
    dragStartX = null;
    chart.drawChart();
    if (right - left > 4) {
      updateState({ zoom: `${chart.xToTime(left).toFixed(3)}_${chart.xToTime(right).toFixed(3)}` });
    } else if (event.type === "mouseup" && rowIndex !== undefined) {
      updateState(buildTestState(rowIndex));
    }
  }

  canvas.onmousedown = event => {
    dragStartX = event.offsetX;
  };
  canvas.onmousemove = handlePointerMove;
  canvas.onmouseup = handlePointerRelease;
  canvas.onmouseleave = handlePointerRelease;
  addEventListener("scroll", () => {
    tooltip.hidden = true;
  });
}

// Parse the state value `zoom`, "START_END", into a range within `fullRange`. Return null if it is empty or invalid.
function parseZoomRange(zoom, fullRange) {
  const [start, end] = zoom.split("_").map(text => clampNumber(parseFloat(text), fullRange.start, fullRange.end));
  if (start <= end) return { start, end: Math.max(end, start + 0.01) };
  return null;
}

function showTimeline({ seconds: totalSeconds, cuts: pauseTimes, lanes }) {
  if (!totalSeconds && !lanes.some(lane => lane.events.length)) {
    findElement("#timeline").remove();
    return;
  }
  const fullRange = { start: 0, end: Math.max(totalSeconds, 0.001) * 1.01 };
  const chart = new TimelineChart(findElement("canvas"), lanes, pauseTimes, fullRange);
  bindTimelinePointer(chart);
  registerScrollTarget(["zoom"], () => findElement("#timeline"));

  const resetZoomButton = findElement("#reset-zoom");
  resetZoomButton.onclick = () => {
    updateState({ zoom: "" });
    findElement("#timeline h2").focus();
  };
  addEventListener("resize", () => chart.drawChart());
  matchMedia("(prefers-color-scheme: dark)").onchange = () => chart.drawChart();
  watchState(["zoom"], zoom => {
    const zoomRange = parseZoomRange(zoom, fullRange);
    chart.visibleRange = zoomRange ?? fullRange;
    resetZoomButton.hidden = zoomRange === null;
    chart.drawChart();
  });
}
