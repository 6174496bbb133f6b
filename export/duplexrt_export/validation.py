"""Test inputs for exported models, and checks of their outputs against the float graph.

Each check raises ExportError if it fails, and otherwise returns its metric for the manifest.
"""

from collections.abc import Iterable

import numpy as np

from duplexrt.audio.resample import resample_audio
from duplexrt.errors import ExportError
from duplexrt.models.piper import Piper
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats, log_softmax
from duplexrt_export.job import ExportJob

TEST_SENTENCE = "The last train leaves from platform four, just after nine."
# An argmax counts as changed only if the float graph scores the new choice this far below its own.
NEAR_TIE_NATS = 0.5
MAX_CHANGED_RATIO = 0.03
MIN_COSINE_SIMILARITY = 0.97
MIN_TARGET_SNR_DB = 40  # float16 has an 11-bit significand.


def load_test_voice(job: ExportJob) -> Piper:
    """Load the TTS model of the bundle that is being written, with its sampling noise disabled."""
    tts = Piper(job.engine, job.output_directory.with_name("voice"))
    tts.spec = tts.spec.make_deterministic()
    return tts


def synthesize_test_audio(job: ExportJob, text: str = TEST_SENTENCE) -> Floats:
    tts = load_test_voice(job)
    return resample_audio(tts.synthesize(text), tts.spec.rate_hz, CLOCK_RATE_HZ)


def compute_snr_db(reference: Floats, chunks: Iterable[Floats]) -> float:
    """Return the ratio of the energy of `reference` to that of its difference from the joined `chunks`."""
    actual = np.concatenate(list(chunks))
    return float(10 * np.log10(np.sum(reference**2) / (np.sum((reference - actual) ** 2) + 1e-12)))


def check_snr(name: str, reference: Floats, chunks: Iterable[Floats]) -> float:
    snr_db = compute_snr_db(reference, chunks)
    if not snr_db >= MIN_TARGET_SNR_DB:
        raise ExportError(
            f"{name} is distorted on this target: its SNR is {snr_db:.0f} dB, below {MIN_TARGET_SNR_DB}; "
            "use another model or --target"
        )
    return snr_db


def check_argmax_agreement(name: str, float_logits: Floats, logits: Floats) -> dict[str, float]:
    """Check the ratio of positions whose argmax differs from the float graph's by more than a near tie."""
    chosen_logits = np.take_along_axis(float_logits, logits.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
    is_changed = float_logits.max(axis=-1) - chosen_logits > NEAR_TIE_NATS
    changed_ratio = float((is_changed | ~np.isfinite(logits).all(axis=-1)).mean())
    if changed_ratio > MAX_CHANGED_RATIO:
        raise ExportError(
            f"the quantized model changes {changed_ratio:.0%} of the float graph's {name} decisions, "
            f"above {MAX_CHANGED_RATIO:.0%}; use a higher --precision"
        )
    return {f"{name}_decisions_changed": changed_ratio}


def check_cosine_similarity(name: str, float_embeddings: Floats, embeddings: Floats) -> float:
    """Check the mean cosine similarity between corresponding embeddings."""
    norms = np.linalg.norm(float_embeddings, axis=-1) * np.linalg.norm(embeddings, axis=-1)
    similarity = float(((float_embeddings * embeddings).sum(axis=-1) / norms).mean())
    if not similarity >= MIN_COSINE_SIMILARITY:
        raise ExportError(
            f"{name}: cosine similarity to the float model is {similarity:.2f}, below {MIN_COSINE_SIMILARITY}; "
            "use --precision float"
        )
    return similarity


def check_kl_divergence(
    name: str, float_logits: Floats, logits: Floats, limit_nats: float
) -> dict[str, float]:
    """Check the mean Kullback-Leibler divergence of the predicted distributions from the float graph's."""
    reference = log_softmax(float_logits)
    divergence = float((np.exp(reference) * (reference - log_softmax(logits))).sum(axis=-1).mean())
    if not divergence <= limit_nats:
        raise ExportError(
            f"{name}: KL divergence from the float model is {divergence:.2f} nats, above {limit_nats}; "
            "use a higher --precision"
        )
    return {"divergence_nats": divergence}
