"""Exports the family's only model: the text that precedes each reply."""

import shutil

from duplexrt_export.job import Exporter, ExportResult


def export_reply_prefix(job):
    shutil.copyfile(job.source_path, job.output_directory / "prefix.txt")
    return ExportResult("text")


EXPORTER = Exporter(export_reply_prefix, single_file_pattern="prefix.txt", is_quantized=False)
