// The entry point: routing between the tabs, table selection and sorting, and the Copy buttons.
"use strict";

(() => {
  const COPIED_LABEL_DURATION_MS = 1500;
  const views = [...document.querySelectorAll(".view")];
  let activeView = null;

  const getTab = (view) => getElement(`tab-${view.dataset.view}`);

  /** Sort `table` by the column `key`. If `table` has no such column, restore the original row order. */
  function sortTable(table, key, isWorstFirst) {
    const body = table.tBodies[0];
    const headings = [...table.tHead.rows[0].cells];
    const sortHeading = headings.find((heading) => heading.dataset.key === key);
    const isLowerBetter = sortHeading?.dataset.better === "lower";
    const direction = isLowerBetter === isWorstFirst ? -1 : 1;
    for (const heading of headings) heading.removeAttribute("aria-sort");
    sortHeading?.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const getValue = (row) => parseFloat(row.cells[sortHeading?.cellIndex]?.dataset.value);
    const rows = [...body.rows].sort(
      (a, b) => compareNumbers(getValue(a), getValue(b), direction) || a.dataset.row - b.dataset.row,
    );
    if (rows.some((row, index) => row !== body.rows[index])) body.append(...rows);
  }

  /** Show the panel of `view` that `query` selects, and sort its tables. */
  function renderPanels(view, query) {
    const buttons = [...view.querySelectorAll(".selector button")];
    const panels = [...view.querySelectorAll(".panel")];
    const matchIndex = buttons.findIndex(({ name, value }) => query.get(name) === value);
    const requestedValue = buttons.length && query.get(buttons[0].name);
    if (requestedValue && matchIndex < 0) {
      getElement("route-error").textContent = `This report has no ${buttons[0].name} “${requestedValue}”.`;
    }
    const selectedIndex = Math.max(0, matchIndex);
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === selectedIndex));
    panels.forEach((panel, index) => (panel.hidden = index !== selectedIndex));
    for (const table of panels[selectedIndex]?.querySelectorAll(".sortable") ?? []) {
      sortTable(table, query.get("sort"), query.get("order") === "worst");
    }
  }

  function renderRoute() {
    const state = UrlState.parseFragment();
    const requestedView = views.find((view) => view.dataset.view === state.view);
    const previousView = activeView;
    activeView = requestedView ?? views[0];
    const hasViewChanged = activeView !== previousView;
    for (const view of views) {
      view.hidden = view !== activeView;
      getTab(view).setAttribute("aria-current", view === activeView ? "page" : "false");
    }
    getElement("route-error").textContent =
      state.view && !requestedView ? `This report has no tab “${state.view}”.` : "";
    if (activeView.dataset.view === "cases") {
      CaseList.render(state, hasViewChanged);
    } else {
      Player.pauseVideo();
      renderPanels(activeView, state.query);
    }
    // The tab's link restores this state after a visit to another tab.
    if (requestedView) getTab(activeView).href = UrlState.getFragment();
    if (hasViewChanged) {
      const savedScrollY = history.state?.scrollY ?? 0;
      scrollTo(0, savedScrollY);
      if (state.caseId && !savedScrollY) CaseList.scrollToCase();
    }
  }

  async function copyToClipboard(button) {
    const source = button.closest(".copyable").querySelector(".copy-source");
    try {
      await navigator.clipboard.writeText(source.textContent);
    } catch {
      // Plain HTTP has no Clipboard API, but may still copy the selection.
      source.closest("details")?.setAttribute("open", "");
      getSelection().selectAllChildren(source);
      if (!document.execCommand("copy")) return;
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), COPIED_LABEL_DURATION_MS);
  }

  function handleClick(event) {
    const button = event.target.closest("button");
    if (button?.matches(".copy")) {
      event.preventDefault(); // inside a <summary>, the click would toggle its <details>
      copyToClipboard(button);
    } else if (button?.matches(".selector button")) {
      UrlState.pushState({ [button.name]: button.value });
    } else if (button?.matches(".sortable th button")) {
      const { query } = UrlState.parseFragment();
      const { key } = button.parentNode.dataset;
      const isSortedBestFirst = query.get("sort") === key && !query.has("order");
      UrlState.pushState({ sort: key, order: isSortedBestFirst ? "worst" : null });
    }
  }

  document.addEventListener("click", handleClick);
  CaseList.initialize();
  UrlState.initialize(renderRoute);
})();
