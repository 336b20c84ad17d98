// Keeps what is typed in a form when its part of the page is replaced, or its session ends.

const key = `draft ${document.body.dataset.principal} ${location.pathname}`;
const fieldsIn = (part) => [...part.querySelectorAll("[data-draft] :is(input:not([type=hidden]), select, textarea)")];
const stateOf = (field) => (field.type === "checkbox" ? "checked" : "value");

export function readDraft(part) {
  return Object.fromEntries(fieldsIn(part).map((field) => [field.name, field[stateOf(field)]]));
}

export function writeDraft(part, draft) {
  for (const field of fieldsIn(part)) {
    if (field.name in draft) field[stateOf(field)] = draft[field.name];
  }
}

export function saveDraft() {
  if (fieldsIn(document).length) sessionStorage.setItem(key, JSON.stringify(readDraft(document)));
}

export function keepDrafts() {
  if (!document.querySelector("[data-draft], #notice")) return;
  const draft = sessionStorage.getItem(key);
  sessionStorage.removeItem(key);
  if (draft && !document.querySelector("#notice, [role=alert]")) writeDraft(document, JSON.parse(draft));
  document.addEventListener("submit", (event) => event.target.matches("[data-draft]") && saveDraft());
}
