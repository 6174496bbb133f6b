// The microphone and the speaker, connected through one AudioWorklet.
const MICROPHONE_RETRY_MS = 5000;
const MICROPHONE_CONSTRAINTS = { channelCount: 1, echoCancellation: true, noiseSuppression: false, autoGainControl: false };
const LEVEL_DECAY_PER_BLOCK = 0.9;

export class AudioDevices {
  #context = new AudioContext({ latencyHint: "interactive" });
  #callbacks;
  #worklet = null;
  #microphoneError = "Starting the microphone";
  #level = 0;

  // `callbacks` has onInputBlock(pcm), onLevel(level) and onError(message), where "" means no error.
  constructor(callbacks) {
    this.#callbacks = callbacks;
  }

  get sampleRate() {
    return this.#context.sampleRate;
  }

  // Resolves when playback is ready. The microphone opens later, because it may wait for a permission prompt.
  async open() {
    if (!isSecureContext) {
      this.#callbacks.onError("Sound needs https");
      return;
    }
    await this.#context.audioWorklet.addModule("worklet.js");
    const options = { channelCount: 1, channelCountMode: "explicit", outputChannelCount: [1] };
    this.#worklet = new AudioWorkletNode(this.#context, "duplex", options);
    this.#worklet.connect(this.#context.destination);
    this.#worklet.port.onmessage = ({ data }) => this.#handleBlock(data);
    this.#context.onstatechange = () => this.#reportError();
    this.#reportError();
    this.#openMicrophone();
  }

  // Call this from a user gesture: the autoplay policy may have suspended the context.
  resume() {
    this.#context.resume();
  }

  queuePlayback(pcm) {
    if (this.#context.state === "running") this.#worklet?.port.postMessage(pcm, [pcm]);
  }

  flushPlayback() {
    this.#worklet?.port.postMessage(null);
  }

  #handleBlock({ pcm, peak }) {
    this.#callbacks.onInputBlock(pcm);
    this.#level = Math.max(LEVEL_DECAY_PER_BLOCK * this.#level, Math.sqrt(peak));
    this.#callbacks.onLevel(this.#level);
  }

  async #openMicrophone() {
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ audio: MICROPHONE_CONSTRAINTS });
      this.#context.createMediaStreamSource(stream).connect(this.#worklet);
      stream.getAudioTracks()[0].onended = () => this.#openMicrophone();
      this.resume();
      this.#microphoneError = "";
    } catch (error) {
      const isDenied = error.name === "NotAllowedError";
      this.#microphoneError = isDenied ? "The microphone is not allowed" : "No microphone";
      if (!isDenied) setTimeout(() => this.#openMicrophone(), MICROPHONE_RETRY_MS);
    }
    this.#reportError();
  }

  #reportError() {
    this.#callbacks.onError(this.#context.state === "running" ? this.#microphoneError : "Tap to begin");
  }
}
