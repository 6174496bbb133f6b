"""ConversationRecorder when a write fails."""

import errno
import wave

import numpy as np
import pytest

from duplexrt.errors import AudioError
from duplexrt_tools.recording import ConversationRecorder

BLOCK = np.zeros(160, np.float32)


def test_full_disk_stops_only_the_recording_and_is_raised_on_exit(tmp_path, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recorder, flush_count = ConversationRecorder(tmp_path, "talk"), 0
    with pytest.raises(AudioError, match="No space left"), recorder.open_files(16_000):
        for _ in range(3):
            recorder.record_audio(BLOCK, BLOCK)
            recorder.flush()
            flush_count += 1
            monkeypatch.setattr(wave.Wave_write, "writeframesraw", raise_disk_full)
    assert flush_count == 3
    assert caplog.text.count("the recording has stopped") == 1
    with wave.open(str(recorder.wav_path)) as wav:
        assert wav.getnframes() == len(BLOCK)
