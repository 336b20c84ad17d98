// Every page works without this. It adds local times, countdowns, confirmations and live updates.

const REFRESH_GAP_MS = 300;
const RETRY_MS = 3000;
const root = document.body.dataset.root;
const offline = document.getElementById("offline");
const localTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
// Each live part as the server last sent it. One that has not changed is left alone, with what is typed in it.
const sent = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));

function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = localTime.format(new Date(time.dateTime));
  }
  for (const left of part.querySelectorAll("[data-left]")) {
    left.dataset.until = Date.now() + 1000 * left.dataset.left;
  }
}

function countDown() {
  for (const left of document.querySelectorAll("[data-until]")) {
    const seconds = Math.max(Math.round((left.dataset.until - Date.now()) / 1000), 0);
    const units = [["d", 86400], ["h", 3600], ["min", 60]];
    const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
    left.textContent = `${Math.floor(seconds / size)} ${unit}`;
  }
}

async function refresh() {
  const response = await fetch(location.href);
  if (response.redirected || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.title = page.title;
  for (const [part, earlier] of sent) {
    const fresh = page.getElementById(part.id);
    if (fresh.innerHTML === earlier) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.href;
    sent.set(part, fresh.innerHTML);
    part.replaceChildren(...fresh.childNodes);
    localize(part);
    [...part.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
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
  if (document.hidden) return;
  changes = new EventSource(`${root}/changes`);
  changes.onmessage = changes.onerror = catchUp;
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// A reload should neither repeat a notice nor send a form again.
const here = new URL(location.href);
here.searchParams.delete("done");
history.replaceState(null, "", here);

localize(document);
setInterval(countDown, 1000);
if (sent.size) {
  follow();
  document.addEventListener("visibilitychange", follow);
  setInterval(() => changes?.readyState === EventSource.CLOSED && follow(), RETRY_MS);
}
