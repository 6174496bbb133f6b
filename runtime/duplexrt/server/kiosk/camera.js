// Captures one JPEG frame per second, and shows the visitor a preview of the video.
const FRAME_INTERVAL_MS = 1000;
const MAX_SIDE_PIXELS = 640;
const MAX_BASE64_LENGTH = 120000; // Keeps frames and audio together below the server's rate limit.
const JPEG_QUALITIES = [0.8, 0.3];

export class Camera {
  #video;
  #onFrame;
  #canvas = document.createElement("canvas");

  // `onFrame` receives a base64 JPEG, or null when the camera is lost.
  constructor(video, onFrame) {
    this.#video = video;
    this.#onFrame = onFrame;
    setInterval(() => this.#captureFrame(), FRAME_INTERVAL_MS);
  }

  async setEnabled(isEnabled) {
    for (const track of this.#video.srcObject?.getTracks() ?? []) track.stop();
    const stream = isEnabled ? await navigator.mediaDevices?.getUserMedia({ video: true }).catch(() => null) : null;
    this.#video.srcObject = stream ?? null;
    this.#video.hidden = !stream;
    if (!stream) return;
    stream.getVideoTracks()[0].onended = () => {
      this.#onFrame(null);
      this.setEnabled(true);
    };
  }

  #captureFrame() {
    const { srcObject, videoWidth, videoHeight } = this.#video;
    if (!srcObject?.active || !videoWidth) return;
    const canvas = this.#canvas;
    const scale = Math.min(MAX_SIDE_PIXELS / Math.max(videoWidth, videoHeight), 1);
    canvas.width = scale * videoWidth;
    canvas.height = scale * videoHeight;
    canvas.getContext("2d").drawImage(this.#video, 0, 0, canvas.width, canvas.height);
    for (const quality of JPEG_QUALITIES) {
      const base64Image = canvas.toDataURL("image/jpeg", quality).split(",")[1];
      if (base64Image.length <= MAX_BASE64_LENGTH) {
        this.#onFrame(base64Image);
        return;
      }
    }
  }
}
