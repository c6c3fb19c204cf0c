// The entry point. It is the last of the concatenated scripts.
for (const section of document.querySelectorAll("section[hidden]")) section.hidden = false;
showOperators();
showCauses();
showTimeline(data.timeline);
data.matrices.forEach(showMatrix);
showTestTable();
findElement("#no-script").remove();
scrollToLinkedView();
showTestDialog();
