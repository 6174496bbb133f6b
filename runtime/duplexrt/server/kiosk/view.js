// Renders conversation events. All text is set through textContent, so it is never parsed as markup.
const MAX_CAPTIONS = 12;

export class ConversationView {
  // State that the page owns. An empty error string means no error.
  state = { connectionError: "Connecting", audioError: "", isMuted: false };
  settings = {}; // The server's `ready` message.
  #cards;
  #captionList = document.getElementById("captions");
  #liveCaptions; // By speaker, the caption that is still being updated.
  #isUserSpeaking;
  #isAwake;

  constructor(cards) {
    this.#cards = cards;
    this.clear();
  }

  clear() {
    this.#captionList.replaceChildren();
    this.#cards.clear();
    this.#liveCaptions = {};
    this.#isUserSpeaking = false;
    this.#isAwake = !this.settings.wake_phrase;
  }

  setState(changes) {
    Object.assign(this.state, changes);
    this.#renderStatus();
  }

  handleEvent(event) {
    switch (event.type) {
      case "ready":
        this.settings = event;
        document.getElementById("title").textContent = document.title = event.title;
        this.clear();
        break;
      case "conversation.forgotten":
        this.clear();
        break;
      case "wake.changed":
        this.#isAwake = event.awake;
        break;
      case "user.state":
        this.#isUserSpeaking = !["idle", "backchannel"].includes(event.state);
        if (event.state === "idle") this.#finishCaption("user")?.remove();
        break;
      case "user.transcript":
        this.#updateCaption("user", event.text);
        break;
      case "user.turn":
        this.#updateCaption("user", event.text);
        this.#finishCaption("user");
        this.#captionList.parentElement.scrollTop = 0; // The scroll origin is the bottom edge.
        break;
      case "reply.started":
      case "reply.progress":
        this.#updateCaption("assistant", event.text ?? "");
        break;
      case "reply.ended":
        this.#finishCaption("assistant")?.classList.toggle("interrupted", event.interrupted);
        break;
      case "task.started":
        this.#cards.addCard(event);
        break;
      case "task.updated":
        this.#cards.updateCard(event);
        break;
      case "task.ended":
        this.#cards.finishCard(event);
    }
    this.#renderStatus();
  }

  #renderStatus() {
    const [stateName, status, hint] = this.#selectStatus();
    document.body.dataset.state = stateName;
    setTextIfChanged(document.getElementById("status"), status);
    setTextIfChanged(document.getElementById("hint"), hint);
    document.getElementById("mute").setAttribute("aria-pressed", this.state.isMuted);
  }

  // Returns the CSS state name, the status line and the hint of the state with the highest priority.
  #selectStatus() {
    const { connectionError, audioError, isMuted } = this.state;
    if (connectionError) return ["offline", connectionError, "Trying again by itself"];
    if (this.#isUserSpeaking) return ["listening", "Listening", "Take your time"];
    if (this.#cards.hasStatus("asking")) return ["asking", "May I?", "Say yes or no, or use the buttons"];
    if (this.#liveCaptions.assistant) return ["speaking", "Speaking", "You can interrupt at any time"];
    if (audioError) return ["audio-error", audioError, "You can also type below"];
    if (isMuted) return ["muted", "Microphone off", "You can still type below"];
    if (this.#cards.hasStatus("running")) return ["working", "Working on it", "You can keep talking"];
    if (this.settings.push_to_talk) return ["ready", "Hold to talk", "Let go when you have finished"];
    if (!this.#isAwake) return ["asleep", `Say “${this.settings.wake_phrase}”`, "Or type below"];
    return ["ready", "Ready", "Just start talking"];
  }

  #updateCaption(speaker, text) {
    if (!this.#liveCaptions[speaker]) {
      this.#liveCaptions[speaker] = this.#captionList.appendChild(document.createElement("li"));
      this.#liveCaptions[speaker].className = `${speaker} live`;
    }
    this.#liveCaptions[speaker].textContent = text;
    if (this.#captionList.children.length > MAX_CAPTIONS) this.#captionList.firstChild.remove();
  }

  // Returns the speaker's live caption, if there was one.
  #finishCaption(speaker) {
    const caption = this.#liveCaptions[speaker];
    delete this.#liveCaptions[speaker];
    caption?.classList.remove("live");
    return caption;
  }
}

// A screen reader announces every write to a live region, even of the same text.
function setTextIfChanged(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
