// One card per task, with its status, its permission request and its buttons.
const FINISHED_CARD_TIMEOUT_MS = 12000;
const BUTTON_LOCK_MS = 1000; // Longer than the interval of a double tap.
const STATUS_LABELS = {
  running: "Working",
  asking: "Needs your say",
  completed: "Done",
  partial: "Partly done",
  failed: "Failed",
  cancelled: "Cancelled",
};

export class TaskCards {
  #list = document.getElementById("tasks");
  #cardsByTaskId = new Map();
  #sendCommand;
  #unlockTimer = null;

  constructor(sendCommand) {
    this.#sendCommand = sendCommand;
    // A held key must not activate the button of the next request.
    this.#list.onkeydown = ({ repeat, target }) => !(repeat && target.matches("button"));
  }

  hasStatus(status) {
    return this.#list.querySelector(`[data-status=${status}]`) !== null;
  }

  clear() {
    this.#list.replaceChildren();
    this.#cardsByTaskId.clear();
  }

  addCard({ task, text }) {
    const card = document.getElementById("card").content.firstElementChild.cloneNode(true);
    // The answer quotes the request that is on screen, and the server applies it to that request only.
    const buildAnswer = (allow) => ({ type: "answer", task, action: card.querySelector(".detail").textContent, allow });
    this.#bindButton(card.querySelector(".allow"), () => buildAnswer(true));
    this.#bindButton(card.querySelector(".deny"), () => buildAnswer(false));
    this.#bindButton(card.querySelector(".cancel"), () => ({ type: "cancel", task }));
    card.querySelector(".request").textContent = text;
    this.#cardsByTaskId.set(task, this.#list.appendChild(card));
    this.#renderCard(card, "running", "");
  }

  updateCard({ task, kind, text }) {
    const card = this.#cardsByTaskId.get(task);
    const status = card?.dataset.status;
    if (status !== "running" && status !== "asking") return;
    if (kind === "permission") {
      this.#renderCard(card, "asking", text);
    } else if (kind === "granted" || kind === "denied") {
      if (text === card.querySelector(".detail").textContent) this.#renderCard(card, "running", "");
    } else if (status === "running" && (kind === "progress" || kind === "correction")) {
      this.#renderCard(card, "running", text);
    }
  }

  // Shows `summary` and not `text`, which may be a raw error or a claim that the tool calls contradict.
  finishCard({ task, status, summary }) {
    const card = this.#cardsByTaskId.get(task);
    if (!card) return;
    this.#renderCard(card, status, summary);
    let removalTimer;
    const restartRemovalTimer = () => {
      clearTimeout(removalTimer);
      removalTimer = setTimeout(() => this.#removeCard(task), FINISHED_CARD_TIMEOUT_MS);
    };
    card.addEventListener("scroll", restartRemovalTimer, { capture: true });
    restartRemovalTimer();
  }

  #removeCard(taskId) {
    this.#cardsByTaskId.get(taskId)?.remove();
    if (this.#cardsByTaskId.delete(taskId)) this.#lockButtons();
  }

  #renderCard(card, status, detail) {
    const haveButtonsChanged = status !== card.dataset.status || status === "asking";
    card.dataset.status = status;
    card.querySelector(".status").textContent = STATUS_LABELS[status];
    card.querySelector(".detail").textContent = detail;
    card.querySelector(".detail").scrollTop = 0;
    if (!haveButtonsChanged) return;
    this.#lockButtons();
    (this.#list.querySelector("[data-status=asking]") ?? card).scrollIntoView({ block: "nearest" });
  }

  #bindButton(button, buildCommand) {
    button.onclick = ({ detail: clickCount }) => {
      if (this.#unlockTimer !== null || clickCount > 1) return;
      this.#sendCommand(buildCommand());
      this.#lockButtons();
    };
  }

  // Disables the buttons of all cards after a tap and after any change that can put a different button under the
  // finger, so that a tap never activates a button that the visitor has not had time to see.
  #lockButtons() {
    clearTimeout(this.#unlockTimer);
    this.#setButtonsDisabled(true);
    this.#unlockTimer = setTimeout(() => {
      this.#unlockTimer = null;
      this.#setButtonsDisabled(false);
    }, BUTTON_LOCK_MS);
  }

  // Unlike the `disabled` property, `aria-disabled` keeps the keyboard focus.
  #setButtonsDisabled(isDisabled) {
    for (const button of this.#list.querySelectorAll("button")) button.setAttribute("aria-disabled", isDisabled);
  }
}
