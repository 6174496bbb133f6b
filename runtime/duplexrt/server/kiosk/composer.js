// The text box for typed turns.
export class Composer {
  #input = document.getElementById("text");

  // `onSubmit(text)` returns whether the text was sent. `onInput()` is called on every edit.
  constructor({ onSubmit, onInput }) {
    const form = this.#input.form;
    form.oninput = onInput;
    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#input.value.trim() && onSubmit(this.#input.value)) this.#input.value = "";
    };
  }

  get hasDraft() {
    return this.#input.value !== "";
  }

  // Replaces the element, because clearing its value leaves earlier text in the browser's undo history.
  reset() {
    const oldInput = this.#input;
    const hadFocus = document.activeElement === oldInput;
    oldInput.value = "";
    this.#input = oldInput.cloneNode();
    oldInput.replaceWith(this.#input);
    if (hadFocus) this.#input.focus();
  }
}
