// The list of cases: its filters and sort order, and the keyboard shortcuts of the Cases tab.
"use strict";

const CaseList = (() => {
  // List items are created in batches while scrolling: creating a thousand would delay the video.
  const ITEM_BATCH_SIZE = 30;
  const MIN_ITEM_HEIGHT_PX = 30;
  const NAME_SORT_KEY = "case name";
  const VIEW_ANGLE_SORT_KEY = "view angle";
  const form = getElement("filters");
  const list = getElement("case-list");
  const linkCache = new Map(); // case -> its <a>, created when it is first listed
  let listedCases = [];
  let sortLabels = []; // the formatted sort value of each listed case
  let selectedCase = null;
  let filterQuery = null; // the query string from which the list was built
  let linkQuery = ""; // the query string of the list's links

  const getControlValue = (name) => form.elements[name]?.value ?? "";
  const compareNames = (a, b) => a.localeCompare(b, "en", { numeric: true });

  /** Return a {caseRecord, label} for each case, with the worst value of the column `key` first. */
  function sortCasesByColumn(key) {
    const { cases, columns, allModels, values, primaryKey } = Report.data;
    const columnIndex = columns.findIndex((column) => column.key === key);
    const { better, decimals } = columns[columnIndex];
    const group = findRunGroup(getControlValue("run")) ?? allModels;
    const subtractedGroup = findRunGroup(getControlValue("minus"));

    function computeMean({ runIndices }, caseIndex) {
      const runValues = runIndices.map((runIndex) => values[caseIndex][runIndex][columnIndex]);
      const presentValues = runValues.filter((value) => value != null);
      return presentValues.length ? presentValues.reduce((a, b) => a + b) / presentValues.length : NaN;
    }

    function formatLabel(value) {
      if (Number.isNaN(value)) return MISSING_VALUE_TEXT;
      return (subtractedGroup && value > 0 ? "+" : "") + formatNumber(value, decimals);
    }

    const rows = group.caseIndicesWorstFirst.map((caseIndex) => ({
      caseRecord: cases[caseIndex],
      value: computeMean(group, caseIndex) - (subtractedGroup ? computeMean(subtractedGroup, caseIndex) : 0),
    }));
    if (key !== primaryKey || subtractedGroup) {
      rows.sort((a, b) => compareNumbers(a.value, b.value, better === "lower" ? -1 : 1));
    }
    return rows.map(({ caseRecord, value }) => ({ caseRecord, label: formatLabel(value) }));
  }

  /** Return a {caseRecord, label} for each case in the selected order. `label` is its sort value. */
  function sortCases() {
    const { cases, primaryKey } = Report.data;
    const key = getControlValue("sort") || primaryKey || NAME_SORT_KEY;
    if (key === NAME_SORT_KEY) {
      return [...cases].sort((a, b) => compareNames(a.id, b.id)).map((caseRecord) => ({ caseRecord, label: "" }));
    }
    if (key === VIEW_ANGLE_SORT_KEY) {
      const formatAngle = ({ viewAngleDeg }) => (viewAngleDeg === null ? MISSING_VALUE_TEXT : `${viewAngleDeg}°`);
      const sortedCases = [...cases].sort((a, b) => compareNumbers(a.viewAngleDeg, b.viewAngleDeg, -1));
      return sortedCases.map((caseRecord) => ({ caseRecord, label: formatAngle(caseRecord) }));
    }
    return sortCasesByColumn(key);
  }

  /** Return the texts of a list item: the bold `name` and the `suffix` on one line, and `details` below. */
  function formatItemTexts({ id, scene, pattern, viewAngleDeg, groups }) {
    const angleTexts = viewAngleDeg === null ? [] : [`${Math.round(viewAngleDeg)}°`];
    if (Report.data.isRendered) {
      const pair = id.replace(`${scene}__`, "").replace(`__${pattern}`, "").replace("__", " → ");
      return { name: scene, suffix: ` ${pattern}`, details: [pair, ...angleTexts].join(" · ") };
    }
    const groupNames = Object.entries(groups).flatMap(([key, names]) => (key === "view_angle" ? [] : names));
    return { name: id, suffix: "", details: [scene, ...groupNames, ...angleTexts].filter(Boolean).join(" · ") };
  }

  /** Return the <a> of `caseRecord`, whose parent is its <li> and whose title is the case id. */
  function getLink(caseRecord) {
    if (!linkCache.has(caseRecord)) {
      const { name, suffix, details } = formatItemTexts(caseRecord);
      const link = createElement(
        "a",
        { title: caseRecord.id, tabindex: -1 }, // roving tabindex: the arrow keys reach the unselected links
        createElement("span", {}, createElement("b", {}, name), suffix),
        createElement("span"), // the sort label
        createElement("small", {}, details),
        createElement("small", {}, caseRecord.preview && "video"),
      );
      createElement("li", {}, link);
      linkCache.set(caseRecord, link);
    }
    return linkCache.get(caseRecord);
  }

  function updateHref(link) {
    const path = `#cases/${encodeURIComponent(link.title)}`;
    link.setAttribute("href", linkQuery ? `${path}?${linkQuery}` : path);
  }

  /** Append list items until they extend more than one screen beyond `lastVisibleIndex`. */
  function appendItems(lastVisibleIndex) {
    const endIndex = Math.min(listedCases.length, lastVisibleIndex + ITEM_BATCH_SIZE + innerHeight / MIN_ITEM_HEIGHT_PX);
    for (let index = list.children.length; index < endIndex; index++) {
      const link = getLink(listedCases[index]);
      link.children[1].textContent = sortLabels[index];
      updateHref(link);
      list.append(link.parentNode);
    }
  }

  /** Filter and sort the cases by the form's values, and remove all list items. */
  function applyFilters() {
    const { cases, groupings } = Report.data;
    const searchTerms = getControlValue("search").toLowerCase().split(/\s+/);
    const groupFilters = groupings.map(({ key }) => [key, getControlValue(key)]).filter(([, name]) => name);
    const scene = getControlValue("scene");
    const requiresVideo = form.elements.video.checked;
    const matchesFilters = ({ caseRecord }) =>
      searchTerms.every((term) => caseRecord.id.toLowerCase().includes(term)) &&
      (!scene || caseRecord.scene === scene) &&
      groupFilters.every(([key, name]) => caseRecord.groups[key]?.includes(name)) &&
      (!requiresVideo || caseRecord.preview);
    const rows = sortCases().filter(matchesFilters);
    if (getControlValue("order")) {
      rows.reverse().sort((a, b) => (a.label === MISSING_VALUE_TEXT) - (b.label === MISSING_VALUE_TEXT)); // missing values stay last
    }
    listedCases = rows.map(({ caseRecord }) => caseRecord);
    sortLabels = rows.map(({ label }) => label);
    list.replaceChildren();
    list.scrollTop = 0;
    getElement("match-count").textContent = `${rows.length.toLocaleString("en")} of ${cases.length.toLocaleString("en")}`;
  }

  /** Set the form's controls from `query`. Returns a description of each value that this report lacks. */
  function setControls(query) {
    const unknownValues = [];
    for (const select of form.querySelectorAll("select")) {
      select.value = query.get(select.name) ?? "";
      if (select.selectedIndex >= 0) continue;
      select.selectedIndex = 0;
      const isDefault = select.name === "sort" && query.get("sort") === Report.data.primaryKey;
      if (!isDefault) unknownValues.push(`${select.name.replace("_", " ")} “${query.get(select.name)}”`);
    }
    const searchText = query.get("search") ?? "";
    if (getControlValue("search") !== searchText) form.elements.search.value = searchText;
    form.elements.video.checked = query.has("video");
    const unknownRuns = query.getAll("show").filter((name) => name && !findRun(name));
    return [...unknownValues, ...unknownRuns.map((name) => `run “${name}”`)];
  }

  /** Mark `caseRecord`, which may be null, as the selected case, and scroll the list to it. */
  function selectCase(caseRecord) {
    const hadFocus = list.contains(document.activeElement);
    for (const link of list.querySelectorAll("[tabindex='0']")) link.tabIndex = -1;
    if (selectedCase) getLink(selectedCase).removeAttribute("aria-current");
    if (listedCases.length) getLink(listedCases.includes(caseRecord) ? caseRecord : listedCases[0]).tabIndex = 0;
    selectedCase = caseRecord;
    if (!caseRecord) return;
    const link = getLink(caseRecord);
    link.setAttribute("aria-current", "true");
    const item = link.parentNode;
    if (!item.isConnected) return;
    // A notice above the list may push the end of the list below the viewport.
    const visibleHeight = Math.min(list.clientHeight, innerHeight - list.getBoundingClientRect().top);
    const minScrollTop = item.offsetTop + item.offsetHeight - visibleHeight;
    list.scrollTop = Math.min(item.offsetTop, Math.max(list.scrollTop, minScrollTop));
    if (hadFocus) link.focus({ preventScroll: true });
  }

  /** Return the query string of the parameters in `query` whose name satisfies `predicate`. */
  function filterParameters(query, predicate) {
    return String(new URLSearchParams([...query].filter(([name]) => predicate(name))));
  }

  /** Return the case `caseId`, or the default case if `caseId` is empty, or null if there is none. */
  function resolveCase(caseId) {
    const { cases, runs } = Report.data;
    if (caseId) return cases.find(({ id }) => id === caseId) ?? null;
    const firstCaseWithPreview = runs.length ? null : listedCases.find(({ preview }) => preview);
    return firstCaseWithPreview ?? listedCases[0] ?? null;
  }

  /** Render the list and the selected case. `hasViewChanged` is true if another tab was active before. */
  function render({ caseId, query }, hasViewChanged) {
    if (!Report.data) return;
    const unknownValues = setControls(query);
    const previousFilterQuery = filterQuery;
    filterQuery = filterParameters(query, (name) => form.elements.namedItem(name));
    linkQuery = filterParameters(query, (name) => name !== "frame" && name !== "object");
    const hasFilterChanged = filterQuery !== previousFilterQuery;
    if (hasFilterChanged) applyFilters();
    else list.querySelectorAll("a").forEach(updateHref);

    const caseRecord = resolveCase(caseId);
    if (caseId && !caseRecord) unknownValues.unshift(`case “${caseId}”`);
    const messages = [];
    if (unknownValues.length) messages.push(`This report has no ${unknownValues.join(" and no ")}.`);
    if (!listedCases.length) messages.push("No case matches these filters.");
    getElement("filter-error").textContent = messages.join(" ");
    appendItems(listedCases.indexOf(caseRecord));
    if (hasFilterChanged || hasViewChanged || caseRecord !== selectedCase) selectCase(caseRecord);
    CaseView.render(caseRecord, query, listedCases);
  }

  /** Scroll to the case view on a narrow screen, where that view is below the list. */
  function scrollToCase() {
    if (matchMedia("(max-width: 860px)").matches) getElement("case").scrollIntoView();
  }

  function moveSelection(offset) {
    const caseRecord = listedCases[listedCases.indexOf(selectedCase) + offset];
    if (caseRecord) UrlState.replaceState({ caseId: caseRecord.id, object: null });
  }

  function handleKeyDown(event) {
    const { target, key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey || form.closest(".view").hidden) return;
    if (target.matches("select, [type=search], .scroll")) return; // these elements handle the same keys natively
    const action = {
      " ": !target.matches("button, summary, [type=checkbox]") && Player.togglePlayback,
      ArrowLeft: () => Player.stepFrames(-1),
      ArrowRight: () => Player.stepFrames(1),
      ArrowUp: () => moveSelection(-1),
      ArrowDown: () => moveSelection(1),
    }[key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  function handleFilterInput({ target: { name, value, type, checked } }) {
    const parameterValue = type === "checkbox" ? checked && "yes" : value;
    const changes = { [name]: parameterValue || null, caseId: "", object: null };
    if (type === "search") UrlState.replaceState(changes); // no history entry for each keystroke
    else UrlState.pushState(changes);
  }

  function handleListClick(event) {
    const caseId = event.target.closest("a")?.title;
    if (!caseId || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    UrlState.pushState({ caseId, object: null });
    scrollToCase();
  }

  /** Add a <select> of `options`, each [text, value], after a default option with an empty value. */
  function addSelect(name, title, options, defaultText = "All") {
    const optionElements = [[defaultText, ""], ...options].map(([text, value]) => new Option(text, value));
    form.lastElementChild.before(createElement("label", {}, title, createElement("select", { name }, ...optionElements)));
  }

  function addFilterControls() {
    const { cases, columns, runGroups, seedGroups, groupings, primaryKey } = Report.data;
    const toOptions = (names) => names.map((name) => [name, name]);
    const scenes = [...new Set(cases.map(({ scene }) => scene))].filter(Boolean);
    if (scenes.length) addSelect("scene", "Scene", toOptions(scenes.sort(compareNames)));
    for (const { key, title, names } of groupings) addSelect(key, title, toOptions(names));
    if (runGroups.length) {
      const runOptions = [...runGroups, ...seedGroups].map(({ title, name }) => [title, name]);
      const hasModelsAndBaselines = new Set(runGroups.map(({ baseline }) => !baseline)).size > 1;
      addSelect("run", "Scores of", runOptions, hasModelsAndBaselines ? "All models" : "All runs");
      addSelect("minus", "Subtract scores of", runOptions, "None");
    }
    const sortOptions = [...columns.map(({ title, key }) => [title, key]), ["Name", NAME_SORT_KEY]];
    if (cases.some(({ viewAngleDeg }) => viewAngleDeg !== null)) sortOptions.push(["View angle", VIEW_ANGLE_SORT_KEY]);
    const defaultIndex = sortOptions.findIndex(([, key]) => key === (primaryKey ?? NAME_SORT_KEY));
    const [[defaultText]] = sortOptions.splice(defaultIndex, 1);
    addSelect("sort", "Sort by", sortOptions, defaultText);
    if (runGroups.length) addSelect("order", "Order", [["Best first", "reversed"]], "Worst first");
    else addSelect("order", "Order", [["Reversed", "reversed"]], "Forward");
  }

  function initialize() {
    getElement("index-error").hidden = Boolean(Report.data);
    getElement("case-browser").hidden = !Report.data;
    if (!Report.data) return;
    addFilterControls();
    CaseView.initialize();
    form.oninput = handleFilterInput;
    form.onsubmit = (event) => event.preventDefault();
    list.onclick = handleListClick;
    list.onscroll = () => {
      if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) appendItems(list.children.length);
    };
    getElement("skip").onclick = () => getElement(getElement("play").disabled ? "scrubber" : "play").focus();
    document.addEventListener("keydown", handleKeyDown);
  }

  return { initialize, render, scrollToCase };
})();
