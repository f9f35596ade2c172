/** Gives each piece of code its Copy button. */
function offerCopies() {
  for (const button of document.querySelectorAll(".copy")) {
    button.hidden = false;
    button.addEventListener("click", async () => {
      button.textContent = (await copied(button.nextElementSibling)) ? "Copied" : "Selected: press Ctrl+C";
    });
    button.addEventListener("blur", () => (button.textContent = "Copy"));
  }
}

async function copied(code) {
  getSelection().selectAllChildren(code);
  // The older call comes first: a notebook's frame is refused the newer one.
  if (!document.execCommand("copy")) {
    try {
      await navigator.clipboard.writeText(code.textContent);
    } catch {
      return false;
    }
  }
  getSelection().removeAllRanges();
  return true;
}
