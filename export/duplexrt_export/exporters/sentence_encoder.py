"""Exports the sentence encoder for fact retrieval, and validates it against the float graph."""

import shutil
from pathlib import Path

from duplexrt.models.decoder import TOKENIZER_FILE
from duplexrt.models.sentence_encoder import GRAPH_FILE, SentenceEncoder
from duplexrt_export.architectures.bert import BertGraph
from duplexrt_export.checkpoints.reader import Checkpoint, save_embeddings
from duplexrt_export.exporters.encoder import get_encoder_weight_format
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import Target, WeightFormat
from duplexrt_export.job import ExportJob, ExportResult, wrap_export_error
from duplexrt_export.validation import TEST_SENTENCE, check_cosine_similarity


def export_sentence_encoder(job: ExportJob) -> ExportResult:
    checkpoint = Checkpoint(job.source_path)
    model = BertGraph(checkpoint)

    def write_model(directory: Path, target: Target, weight_format: WeightFormat) -> SentenceEncoder:
        save_embeddings(directory, model.read_embeddings())
        ops = target(directory / GRAPH_FILE, weight_format)
        model.build_encoder(ops)
        ops.save()
        with wrap_export_error(f"cannot read {job.source_path / TOKENIZER_FILE}"):
            shutil.copyfile(job.source_path / TOKENIZER_FILE, directory / TOKENIZER_FILE)
            return SentenceEncoder(job.engine, directory)

    weight_format = get_encoder_weight_format(job)
    reference = write_model(job.scratch_directory, CpuOps, "float").encode(TEST_SENTENCE)
    actual = write_model(job.output_directory, job.target, weight_format).encode(TEST_SENTENCE)
    checks = {"cosine_similarity": check_cosine_similarity("retriever", reference, actual)}
    checkpoint.require_all_read("position_ids", "pooler.dense.weight", "pooler.dense.bias")
    return ExportResult(job.target.get_stored_format(weight_format), checks)
