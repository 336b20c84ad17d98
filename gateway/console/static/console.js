// Every page works without this. It adds local times, countdowns, confirmations, drafts and live updates.

import { keepDrafts } from "./drafts.js";
import { keepUpToDate } from "./live.js";
import { countDown, localize } from "./times.js";

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

// The second click of a double click may land on the next page, where another button has taken that place.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});

// A reload should neither repeat a notice nor send a form again.
const here = new URL(location.href);
here.searchParams.delete("done");
history.replaceState(null, "", here);

keepUpToDate(); // first, since it notes the page as the server sent it
localize(document);
keepDrafts();
setInterval(countDown, 1000);
