// The URL fragment, #view/caseId?query, is the page's only state. Controls write it, and views read it.
"use strict";

const UrlState = (() => {
  const WRITE_INTERVAL_MS = 320; // Safari rejects more than 100 history writes in 30 s
  let fragment = location.hash; // newer than location.hash while a write is throttled
  let writeTimer = null;
  let lastWriteTimeMs = -Infinity;
  let onChange = () => {};

  const getFragment = () => fragment;

  /** Return the current state as {view, caseId, query}. */
  function parseFragment() {
    const [, view, encodedId, query] = fragment.match(/^#?([^/?]*)\/?([^?]*)\??(.*)$/s);
    const caseId = new URLSearchParams(`id=${encodedId}`).get("id");
    return { view, caseId, query: new URLSearchParams(query) };
  }

  /**
   * Return the current fragment with `changes` applied. Keys other than `view` and `caseId` are
   * query parameters: an array repeats the parameter, and null removes it.
   */
  function buildFragment(changes) {
    const state = parseFragment();
    const visibleView = document.querySelector(".view:not([hidden])").dataset.view;
    const { view = visibleView, caseId = state.caseId, ...parameters } = changes;
    for (const [name, values] of Object.entries(parameters)) {
      state.query.delete(name);
      for (const value of [values ?? []].flat()) state.query.append(name, value);
    }
    const path = caseId ? `${view}/${encodeURIComponent(caseId)}` : view;
    const query = String(state.query);
    return query ? `#${path}?${query}` : `#${path}`;
  }

  function writeHistoryEntry() {
    clearTimeout(writeTimer);
    lastWriteTimeMs = performance.now();
    history.replaceState({ scrollY }, "", fragment || location.href);
  }

  /** Apply `changes` that are already displayed to the current history entry, without rendering. */
  function replaceStateWithoutRendering(changes) {
    fragment = buildFragment(changes);
    clearTimeout(writeTimer);
    const delayMs = lastWriteTimeMs + WRITE_INTERVAL_MS - performance.now();
    if (delayMs > 0) writeTimer = setTimeout(writeHistoryEntry, delayMs);
    else writeHistoryEntry();
  }

  /** Apply `changes` to the current history entry, and render. The Back button does not undo them. */
  function replaceState(changes) {
    replaceStateWithoutRendering(changes);
    onChange();
  }

  /** Apply `changes` in a new history entry, and render. */
  function pushState(changes) {
    const nextFragment = buildFragment(changes);
    if (nextFragment === fragment) return;
    writeHistoryEntry();
    fragment = nextFragment;
    history.pushState(null, "", fragment);
    onChange();
  }

  /** Call `listener` now and after every change of the state. */
  function initialize(listener) {
    onChange = listener;
    history.scrollRestoration = "manual";
    document.addEventListener("click", ({ target }) => target.closest("a") && writeHistoryEntry(), true);
    addEventListener("hashchange", () => {
      clearTimeout(writeTimer);
      fragment = location.hash;
      onChange();
    });
    onChange();
  }

  return { getFragment, parseFragment, buildFragment, replaceStateWithoutRendering, replaceState, pushState, initialize };
})();
