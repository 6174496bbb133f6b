"""One representative step of each model, which `doctor` times and compares across engines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplexrt.audio.resample import resample_audio
from duplexrt.bundles.manifest import Bundle
from duplexrt.engines.protocols import Engine, Graph
from duplexrt.models import sense_voice, silero_vad, soulx
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.gander.encoders import AudioEncoderStream
from duplexrt.models.gander.flow import CHUNK_CODES, LOOK_AHEAD_CODES, FlowStream
from duplexrt.models.gander.hift import HOP_SAMPLES
from duplexrt.models.gander.talker import Talker
from duplexrt.models.gander.thinker import Thinker, ThinkerStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.mimi import CHUNK_FRAMES, Mimi, MimiStream
from duplexrt.models.minimind import CODEBOOKS, MiniMind, MiniMindStream
from duplexrt.models.piper import Piper, build_acoustic_inputs, run_vocoder
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.models.siglip import Siglip
from duplexrt.models.smart_turn import SmartTurn
from duplexrt.models.whisper import SAMPLE_BUCKETS, TRAILING_SILENCE_SAMPLES, Whisper, WhisperStream
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats
from duplexrt.utils.memory import translate_oom_error
from duplexrt.utils.steps import run_to_completion

SENTENCE = "Which platform do I need for the airport?"


class Probe(NamedTuple):
    name: str
    step_description: str
    graph: Graph
    run_step: Callable[[], Array]


def create_probes(engine: Engine, bundle: Bundle) -> Iterator[Probe]:
    with translate_oom_error("voice"):
        tts = Piper(engine, bundle.get_model_directory("voice"))
    tts.spec = tts.spec.make_deterministic()
    phonemes, _ = build_acoustic_inputs(tts.spec, tts.phonemizer.phonemize_words(SENTENCE))
    latent = tts.acoustic.run(phonemes)[0][0]
    yield Probe("voice, acoustic", "a sentence", tts.acoustic, lambda: tts.acoustic.run(phonemes)[0])
    yield Probe(
        "voice, vocoder",
        "a first window",
        tts.vocoder,
        lambda: next(run_vocoder(tts.vocoder, tts.spec, latent)),
    )
    speech = resample_audio(tts.synthesize(SENTENCE), tts.spec.rate_hz, CLOCK_RATE_HZ)
    tts.phonemizer.close()
    yield from create_model_probes(engine, bundle, speech)


def create_model_probes(engine: Engine, bundle: Bundle, speech: Floats) -> Iterator[Probe]:
    """Yield a probe for each model in `bundle` except the TTS."""
    for model_name, create_probe in _PROBE_FACTORIES.items():
        if model_name in bundle.manifest.models:
            with translate_oom_error(name := model_name.replace("_", " ")):
                yield Probe(name, *create_probe(engine, bundle.get_model_directory(model_name), speech))


_ProbeFields = tuple[str, Graph, Callable[[], Array]]


def _create_vad_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    model, window = (
        silero_vad.SileroVad(engine, model_directory),
        speech[CLOCK_RATE_HZ // 2 :][: silero_vad.WINDOW_SAMPLES],
    )
    return (
        "32 ms of audio",
        model.graph,
        lambda: _to_distribution(silero_vad.VadStream(model).predict_speech(window)),
    )


def _create_smart_turn_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    model = SmartTurn(engine, model_directory)
    return "a pause", model.graph, lambda: _to_distribution(model.predict_end_of_turn(speech))


def _create_asr_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    if (model_directory / sense_voice.GRAPH_FILE).exists():
        return _create_sense_voice_probe(engine, model_directory, speech)
    model = Whisper(engine, model_directory)
    asr = WhisperStream(model, "en")
    # At exactly a bucket's length, the CPU and a GPU encode the same input.
    speech = np.pad(speech, (0, SAMPLE_BUCKETS[0]))[: SAMPLE_BUCKETS[0] - TRAILING_SILENCE_SAMPLES]
    return "a sentence's first token", model.encoder, lambda: asr.compute_logits(speech, ())


def _create_sentence_encoder_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    model = SentenceEncoder(engine, model_directory)
    return "a sentence", model.graph, lambda: model.encode(SENTENCE)


def _create_llm_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    model = LanguageModel(engine, model_directory)
    *context, last = model.chat.before_system + model.encode(SENTENCE)
    stream = DecoderStream(model.decoder, 512)
    stream.feed_tokens(context)

    def run_step() -> Array:
        stream.window.rollback(len(context))
        return stream.feed_tokens([last])

    return "a token", model.decoder.graph, run_step


def _create_sense_voice_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    model = sense_voice.SenseVoice(engine, model_directory)
    return "a sentence", model.graph, lambda: model.encode(speech)


def _create_soulx_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    model = soulx.Soulx(engine, model_directory)
    stream = DecoderStream(model.decoder, 512)

    def run_step() -> Array:
        stream.window.clear()
        codes = model.encode_audio(speech[: soulx.WINDOW_SAMPLES])[-1] + model.spec.first_code
        return stream.feed_tokens([*model.spec.prompt, *codes, model.spec.end_of_text])

    return "160 ms with no words", model.encoder, run_step


def _create_vision_encoder_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    model, image = Siglip(engine, model_directory), np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    return "an image", model.stages[0], lambda: model.encode(image)


def _create_minimind_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    stream = MiniMindStream(model := MiniMind(engine, model_directory))
    prompt = model.build_prompt([model.encode(SENTENCE)])

    def run_step() -> Array:
        stream.clear()
        stream.feed_tokens(prompt.tokens[:-1].tolist(), prompt.codec_embeddings[:-1], None, True)
        return np.concatenate(
            stream.feed_tokens(prompt.tokens[-1:].tolist(), prompt.codec_embeddings[-1:], None, True),
            axis=None,
        )

    return "a prompt and a step", model.talker, run_step


def _create_codec_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    stream = MimiStream(model := Mimi(engine, model_directory))

    def run_step() -> Array:
        stream.reset()
        return stream.decode(np.arange(CHUNK_FRAMES * CODEBOOKS).reshape(-1, CODEBOOKS))

    return "320 ms of audio", model.graph, run_step


def _create_thinker_probe(engine: Engine, model_directory: Path, speech: Floats) -> _ProbeFields:
    stream = ThinkerStream(model := Thinker(engine, model_directory, has_tools=False), 1024)
    audio_encoder, image = (
        AudioEncoderStream(model.audio_encoder, model.spec.audio_encoder),
        np.arange(192, dtype=np.uint8).reshape(8, 8, 3),
    )

    def run_step() -> Array:
        stream.window.clear()
        audio_encoder.reset()
        stream.set_slate("")
        return stream.open_unit(audio_encoder.encode(speech[:CLOCK_RATE_HZ]), model.encode_image(image))

    return "a second with a frame", model.decoder.graph, run_step


def _create_talker_probe(engine: Engine, model_directory: Path, _: Floats) -> _ProbeFields:
    flow = FlowStream((model := Talker(engine, model_directory)).flow)
    stream = DecoderStream(model.decoder, 16)

    def run_step() -> Array:
        flow.reset()
        stream.window.clear()
        mel = run_to_completion(flow.generate_mel(range(CHUNK_CODES + LOOK_AHEAD_CODES)))
        audio = model.hift.decode(mel, np.zeros(mel.shape[1] * HOP_SAMPLES, np.float32))
        return np.concatenate([stream.feed_tokens([0]), mel, audio], axis=None)

    return "a code, and token2wav for a second", model.decoder.graph, run_step


def _to_distribution(probability: float) -> Array:
    return np.array([probability, 1 - probability])


_PROBE_FACTORIES = {
    "vad": _create_vad_probe,
    "turn": _create_smart_turn_probe,
    "recogniser": _create_asr_probe,
    "retriever": _create_sentence_encoder_probe,
    "language_model": _create_llm_probe,
    "turn_state": _create_soulx_probe,
    "audio_encoder": _create_sense_voice_probe,
    "vision_encoder": _create_vision_encoder_probe,
    "omni": _create_minimind_probe,
    "codec": _create_codec_probe,
    "thinker": _create_thinker_probe,
    "talker": _create_talker_probe,
}
