// Runs on the audio thread: posts microphone input in 20 ms blocks, and plays queued 16-bit PCM chunks.
const BLOCKS_PER_SECOND = 50;

class DuplexProcessor extends AudioWorkletProcessor {
  #playbackQueue = [];
  #playbackOffset = 0; // The next sample of the first chunk in the queue.
  #inputBlock;
  #inputLength;
  #peak;

  constructor() {
    super();
    this.#startBlock();
    // A message is a PCM chunk to queue, or null to flush the queue.
    this.port.onmessage = ({ data }) => {
      if (data) {
        this.#playbackQueue.push(new Int16Array(data));
      } else {
        this.#playbackQueue = [];
        this.#playbackOffset = 0;
      }
    };
  }

  process([[microphone]], [[speaker]]) {
    for (let index = 0; index < speaker.length; index++) {
      const inputSample = Math.max(-1, Math.min(1, microphone?.[index] ?? 0));
      speaker[index] = this.#pullSample();
      this.#inputBlock[this.#inputLength++] = inputSample * 32767;
      this.#peak = Math.max(this.#peak, Math.abs(inputSample), Math.abs(speaker[index]));
      if (this.#inputLength === this.#inputBlock.length) {
        this.port.postMessage({ pcm: this.#inputBlock.buffer, peak: this.#peak }, [this.#inputBlock.buffer]);
        this.#startBlock();
      }
    }
    return true;
  }

  #pullSample() {
    const chunk = this.#playbackQueue[0];
    if (!chunk) return 0;
    const sample = chunk[this.#playbackOffset++] / 32768;
    if (this.#playbackOffset === chunk.length) {
      this.#playbackQueue.shift();
      this.#playbackOffset = 0;
    }
    return sample;
  }

  #startBlock() {
    this.#inputBlock = new Int16Array(Math.round(sampleRate / BLOCKS_PER_SECOND));
    this.#inputLength = this.#peak = 0;
  }
}

registerProcessor("duplex", DuplexProcessor);
