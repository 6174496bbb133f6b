// The WebSocket to the server, with a heartbeat and reconnection.
const MIN_RETRY_MS = 250;
const MAX_RETRY_MS = 5000;
const MAX_BUFFERED_BYTES = 1 << 18; // Above this, audio and frames would arrive too late, and are dropped.
const PING_INTERVAL_MS = 1000;
// Timeouts count pings and not milliseconds, because browsers throttle timers in background tabs.
const UNRESPONSIVE_PING_COUNT = 4;
const RECONNECT_PING_COUNT = 15;

export class Connection {
  #url = new URL("conversation", location);
  #callbacks;
  #socket = null;
  #retryMs = MIN_RETRY_MS;
  #pingsSincePong = 0;
  #pingsSinceHealthy = 0;

  // `callbacks` has onAudio(pcm), onEvent(event), onDisconnect() and onStatus(error), where "" means no error.
  constructor(sampleRate, callbacks) {
    this.#callbacks = callbacks;
    // The page's URL has the token in its fragment, which a browser never sends in an HTTP request.
    const token = new URLSearchParams(location.hash.slice(1)).get("token") ?? "";
    this.#url.protocol = this.#url.protocol.replace("http", "ws");
    this.#url.search = new URLSearchParams({ rate: sampleRate, token });
    setInterval(() => this.#sendPing(), PING_INTERVAL_MS);
  }

  open() {
    this.#pingsSincePong = 0;
    this.#socket = new WebSocket(this.#url);
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onmessage = ({ data }) => this.#handleMessage(data);
    this.#socket.onclose = () => this.#scheduleReconnect();
  }

  // Sends an ArrayBuffer as a binary frame and anything else as JSON. Returns false if the socket is not open.
  send(message) {
    if (this.#socket?.readyState !== WebSocket.OPEN) return false;
    this.#socket.send(message instanceof ArrayBuffer ? message : JSON.stringify(message));
    return true;
  }

  sendMedia(message) {
    if (this.#socket?.bufferedAmount < MAX_BUFFERED_BYTES) this.send(message);
  }

  #handleMessage(data) {
    if (data instanceof ArrayBuffer) {
      this.#callbacks.onAudio(data);
      return;
    }
    const event = JSON.parse(data);
    if (event.type === "ready") this.#retryMs = MIN_RETRY_MS;
    if (event.type === "ready" || event.type === "pong") {
      this.#pingsSincePong = 0;
      if (event.healthy) {
        this.#pingsSinceHealthy = 0;
        this.#callbacks.onStatus("");
      }
    }
    if (event.type !== "pong") this.#callbacks.onEvent(event);
  }

  #sendPing() {
    if (!this.#socket) return;
    const isOpen = this.send({ type: "ping" });
    if (isOpen && ++this.#pingsSinceHealthy > UNRESPONSIVE_PING_COUNT) this.#callbacks.onStatus("Not responding");
    if (++this.#pingsSincePong > RECONNECT_PING_COUNT) this.#scheduleReconnect();
  }

  async #scheduleReconnect() {
    // A frozen server never completes the closing handshake, so this does not wait for the close event.
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = null;
    const retryMs = this.#retryMs;
    this.#retryMs = Math.min(2 * retryMs, MAX_RETRY_MS);
    this.#callbacks.onStatus("Reconnecting");
    if (retryMs === MIN_RETRY_MS) this.#callbacks.onDisconnect();
    if (retryMs > 2 * MIN_RETRY_MS) this.#callbacks.onStatus(await diagnoseRejection());
    setTimeout(() => this.open(), retryMs);
  }
}

// A browser does not expose the HTTP status of a rejected WebSocket handshake, so the cause is inferred from /health.
async function diagnoseRejection() {
  const health = await fetch("health", { signal: AbortSignal.timeout(PING_INTERVAL_MS) })
    .then((response) => response.json())
    .catch(() => null);
  if (!health?.healthy) return "Reconnecting";
  return health.conversations >= health.limit ? "All lines are busy" : "The token is missing or wrong";
}
