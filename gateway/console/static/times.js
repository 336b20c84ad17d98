// Times in the reader's own zone, and countdowns by the gateway's clock.

const localTime = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];
let clockAhead = 0;

export function setClock(page) {
  clockAhead = page.body.dataset.now - Date.now() / 1000;
}

export function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    time.title = time.textContent;
    time.textContent = localTime.format(new Date(time.dateTime));
  }
  for (const tooltip of part.querySelectorAll("title[data-time]")) {
    const [what] = tooltip.textContent.split(" from ");
    tooltip.textContent = `${what} from ${localTime.format(new Date(tooltip.dataset.time))}`;
  }
}

export function countDown() {
  for (const left of document.querySelectorAll("[data-until]")) {
    const seconds = Math.max(Math.round(left.dataset.until - clockAhead - Date.now() / 1000), 0);
    const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
    left.textContent = `${Math.floor(seconds / size)} ${unit}`;
  }
}
