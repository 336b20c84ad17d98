// Loads the page again and replaces its `data-live` parts: at each change of a decision if the page's
// `data-updates` has "stream", and every few seconds if it has "poll".

import { readDraft, saveDraft, writeDraft } from "./drafts.js";
import { localize, setClock } from "./times.js";

const REFRESH_GAP_MS = 300;
const RETRY_MS = 3000;
const POLL_MS = 5000;
const offline = document.getElementById("offline");
const sent = new Map(); // each live part as the server last sent it
const wants = (updates) => document.body.dataset.updates.includes(updates);
const rowsOf = (page) => [...page.querySelectorAll("[data-row]")].map((row) => row.dataset.row).join();

// Without what differs each time that it is sent.
function contentOf(part) {
  const copy = part.cloneNode(true);
  for (const varying of copy.querySelectorAll("[name=once]")) varying.remove();
  for (const left of copy.querySelectorAll("[data-until]")) left.textContent = "";
  return copy.innerHTML;
}

function replace(part, fresh) {
  const draft = readDraft(part);
  const focused = part.contains(document.activeElement) && document.activeElement;
  const once = document.querySelector("[name=once]")?.value;
  part.replaceChildren(...fresh.childNodes);
  // A form that was sent just now is still the same form.
  if (once) for (const field of part.querySelectorAll("[name=once]")) field.value = once;
  localize(part);
  writeDraft(part, draft);
  const isFocused = (each) => each.tagName === focused.tagName && each.href === focused.href;
  [...part.querySelectorAll("a, textarea")].find(isFocused)?.focus({ preventScroll: true });
}

async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected || response.status === 404) {
    saveDraft();
    return location.reload();
  }
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // Rows that move would put another row's button under the finger.
  const wouldMoveButtons = rowsOf(page) !== rowsOf(document) && document.querySelector("[data-row] button");
  document.getElementById("changed").hidden = !wouldMoveButtons;
  if (wouldMoveButtons) return;
  document.title = page.title;
  document.body.dataset.updates = page.body.dataset.updates;
  setClock(page);
  for (const [part, earlier] of sent) {
    const fresh = page.getElementById(part.id);
    sent.set(part, contentOf(fresh));
    if (sent.get(part) !== earlier) replace(part, fresh);
  }
}

let stale = false;
let refreshing = false;
async function catchUp() {
  stale = true;
  if (refreshing) return;
  refreshing = true;
  while (stale) {
    stale = false;
    offline.hidden = await refresh().then(() => true, () => false);
    stale ||= !offline.hidden;
    await new Promise((resolve) => setTimeout(resolve, offline.hidden ? REFRESH_GAP_MS : RETRY_MS));
  }
  refreshing = false;
}

// A browser opens only six connections to a host, so a hidden tab gives up its stream.
let changes;
function follow() {
  changes?.close();
  if (document.hidden || !wants("stream")) return;
  changes = new EventSource(`${document.body.dataset.root}/changes`);
  changes.onmessage = changes.onerror = catchUp;
}

function poll() {
  if (!document.hidden && wants("poll")) catchUp();
}

export function keepUpToDate() {
  if (!document.body.dataset.updates) return;
  for (const part of document.querySelectorAll("[data-live]")) sent.set(part, contentOf(part));
  document.body.classList.add("is-live");
  setClock(document);
  follow();
  document.addEventListener("visibilitychange", follow);
  document.addEventListener("visibilitychange", poll);
  setInterval(() => changes?.readyState === EventSource.CLOSED && follow(), RETRY_MS);
  setInterval(poll, POLL_MS);
}
