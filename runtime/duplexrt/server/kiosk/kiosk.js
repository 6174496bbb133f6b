// The page's entry point: connects the audio devices, the camera and the controls to the server.
import { AudioDevices } from "./audio.js";
import { Camera } from "./camera.js";
import { TaskCards } from "./cards.js";
import { Composer } from "./composer.js";
import { Connection } from "./connection.js";
import { ConversationView } from "./view.js";

const MAX_TAP_MS = 300; // With push-to-talk, a shorter press is a tap.

const orb = document.getElementById("orb");
const view = new ConversationView(new TaskCards(sendCommand));
const composer = new Composer({ onSubmit: (text) => sendCommand({ type: "text", text }), onInput: reportActivity });
const camera = new Camera(document.getElementById("camera"), (picture) => connection.sendMedia({ type: "see", picture }));
const audio = new AudioDevices({
  onInputBlock: (pcm) => connection.sendMedia(view.state.isMuted ? new ArrayBuffer(pcm.byteLength) : pcm),
  onLevel: (level) => orb.style.setProperty("--level", view.state.isMuted ? 0 : level.toFixed(1)),
  onError: (audioError) => view.setState({ audioError }),
});
const connection = new Connection(audio.sampleRate, {
  onAudio: (pcm) => audio.queuePlayback(pcm),
  onEvent: handleEvent,
  onStatus: (connectionError) => view.setState({ connectionError }),
  onDisconnect: handleDisconnect,
});
let isVisitorPresent; // Undefined until the integrator's script reports it.
let pressStartMs = null;
let offlineResetTimer;

function sendCommand(command) {
  return connection.send(command);
}

function handleEvent(event) {
  view.handleEvent(event);
  if (event.type === "conversation.forgotten") resetVisitorState();
  if (event.type !== "ready") return;
  camera.setEnabled(event.camera);
  if (isVisitorPresent !== undefined) sendCommand({ type: "presence", present: isVisitorPresent });
  if (composer.hasDraft || view.state.isMuted) reportActivity();
}

function handleDisconnect() {
  audio.flushPlayback();
  view.clear();
  reportActivity();
}

function resetVisitorState() {
  composer.reset();
  view.setState({ isMuted: false });
}

// Restarts the idle timeout. The server owns that timer, and the page runs it only while disconnected.
function reportActivity() {
  clearTimeout(offlineResetTimer);
  const timeoutMs = 1000 * view.settings.forget_after_s;
  if (!sendCommand({ type: "activity" }) && timeoutMs) offlineResetTimer = setTimeout(resetVisitorState, timeoutMs);
}

function sendButtonState(isPressed) {
  return sendCommand({ type: "press", down: isPressed });
}

function pressOrb() {
  if (!view.settings.push_to_talk) {
    sendCommand({ type: "interrupt" });
    return;
  }
  pressStartMs ??= performance.now();
  sendButtonState(true);
}

function releaseOrb() {
  if (pressStartMs !== null && performance.now() - pressStartMs < MAX_TAP_MS) sendCommand({ type: "interrupt" });
  pressStartMs = null;
  sendButtonState(false);
}

// Enter and Space operate the focused orb. With push-to-talk, Space also does unless it is typed into the text box.
function isOrbKey({ key, target }) {
  if (target === orb) return key === " " || key === "Enter";
  return key === " " && view.settings.push_to_talk && target.id !== "text";
}

orb.onpointerdown = ({ pointerId }) => {
  orb.setPointerCapture(pointerId);
  pressOrb();
};
orb.onlostpointercapture = window.onblur = releaseOrb;
orb.oncontextmenu = () => false;
// Assistive technology sends a click with no pointer or key event.
orb.onclick = ({ detail }) => {
  if (detail === 0) sendCommand({ type: "interrupt" });
};
addEventListener("keydown", (event) => {
  audio.resume();
  if (!isOrbKey(event)) return;
  event.preventDefault(); // Otherwise Space would also activate a focused button, such as Allow.
  if (!event.repeat) pressOrb();
});
addEventListener("keyup", ({ key }) => {
  if (pressStartMs !== null && (key === " " || key === "Enter")) releaseOrb();
});
addEventListener("click", () => audio.resume());
document.getElementById("mute").onclick = () => {
  view.setState({ isMuted: !view.state.isMuted });
  reportActivity();
};
document.getElementById("reset").onclick = () => {
  resetVisitorState();
  sendCommand({ type: "reset" });
};

// The public API for an integrator's script or sensor.
window.duplexrt = {
  press: sendButtonState,
  presence(isPresent) {
    isVisitorPresent = Boolean(isPresent);
    return sendCommand({ type: "presence", present: isVisitorPresent });
  },
};

// Playback starts before the connection opens, so that the start of the greeting is not lost.
audio.open().finally(() => connection.open());
