"""Maps the name of each model in a bundle to its exporter.

Another package adds an exporter with an entry point in the group `duplexrt.exporters`. The name of the entry
point is the model name, and its object is an `Exporter`.
"""

from collections.abc import Collection
from importlib.metadata import entry_points

from duplexrt.errors import ExportError
from duplexrt_export.exporters.asr import export_asr
from duplexrt_export.exporters.gander.talker import export_talker
from duplexrt_export.exporters.gander.thinker import export_thinker, read_prompt
from duplexrt_export.exporters.llm import export_llm
from duplexrt_export.exporters.mimi import export_codec
from duplexrt_export.exporters.minimind import export_minimind, export_speakers
from duplexrt_export.exporters.piper import export_tts
from duplexrt_export.exporters.sense_voice import export_audio_encoder
from duplexrt_export.exporters.sentence_encoder import export_sentence_encoder
from duplexrt_export.exporters.siglip import export_vision_encoder
from duplexrt_export.exporters.silero_vad import export_vad
from duplexrt_export.exporters.smart_turn import export_smart_turn
from duplexrt_export.exporters.soulx import export_turn_state
from duplexrt_export.job import CHECKPOINT_FILES, Exporter, wrap_export_error

ENTRY_POINT_GROUP = "duplexrt.exporters"
SENSE_VOICE_FILES = "config.yaml", "model.pt", "am.mvn", "*.bpe.model"

# Models are exported in this order. The TTS model is first because it synthesizes the others' test audio.
BUILTIN_EXPORTERS = {
    "voice": Exporter(export_tts, single_file_pattern="*.onnx.json", is_quantized=False),
    "talker": Exporter(export_talker, ("talker/*.*", "talker/assets/*.*", "talker/assets/token2wav/*.*")),
    "vad": Exporter(export_vad, single_file_pattern="silero_vad*sequence.onnx", is_quantized=False),
    "turn": Exporter(export_smart_turn, single_file_pattern="smart-turn-v3*-cpu.onnx"),
    "recogniser": Exporter(export_asr, CHECKPOINT_FILES + SENSE_VOICE_FILES, model_types=("whisper",)),
    "retriever": Exporter(export_sentence_encoder, model_types=("bert",)),
    "language_model": Exporter(export_llm, model_types=("idefics3",)),
    # The .pth file overrides all safetensors files of the release, so those are not downloaded.
    "turn_state": Exporter(
        export_turn_state, ("config.yaml", "*/config.json", "*/tokenizer.json", "SoulX-Duplug/*.pth")
    ),
    "codec": Exporter(export_codec, model_types=("mimi",), is_quantized=False),
    "audio_encoder": Exporter(export_audio_encoder, SENSE_VOICE_FILES),
    "vision_encoder": Exporter(
        export_vision_encoder,
        (*CHECKPOINT_FILES, "preprocessor_config.json"),
        model_types=("siglip", "siglip_vision_model", "idefics3"),
    ),
    "omni": Exporter(export_minimind, (*CHECKPOINT_FILES, "pytorch_model.bin"), model_types=("minimind-o",)),
    "speakers": Exporter(export_speakers, single_file_pattern="voices.pt"),
    "thinker": Exporter(
        export_thinker, ("thinker/*.json", "thinker/*.safetensors"), check_sources=read_prompt
    ),
}


def load_exporters(model_names: Collection[str]) -> dict[str, Exporter]:
    """Return the exporters of `model_names` in export order, with the built-in ones first.

    A name without an exporter is omitted: it is a setting that exporters read from `ExportJob.sources`.
    Entry points of other models are not imported, so a broken plugin affects only its own bundles.
    """
    exporters = {name: exporter for name, exporter in BUILTIN_EXPORTERS.items() if name in model_names}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        if entry_point.name not in model_names or entry_point.name in exporters:
            continue
        with wrap_export_error(f"cannot load the exporter {entry_point.value}"):
            exporter = entry_point.load()
        if not isinstance(exporter, Exporter):
            raise ExportError(f"the entry point {entry_point.value} is not a duplexrt_export.job.Exporter")
        exporters[entry_point.name] = exporter
    return exporters
