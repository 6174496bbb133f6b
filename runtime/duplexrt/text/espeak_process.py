"""The eSpeak NG subprocess: for each line of text on stdin, it writes one line of IPA phonemes to stdout.

eSpeak NG is GPL-licensed and has global state, so it is never loaded into the runtime's process.
Usage: espeak_process.py LIBRARY_PATH DATA_DIRECTORY VOICE
"""

import ctypes
import os
import sys

# Constants from speak_lib.h.
AUDIO_OUTPUT_SYNCHRONOUS = 2
INITIALIZE_DONT_EXIT = 0x8000
CHARS_UTF8 = 1
PHONEMES_IPA = 2


def main(library_path: str, data_directory: str, voice: str) -> int:
    espeak = ctypes.CDLL(library_path)
    espeak.espeak_TextToPhonemes.restype = ctypes.c_char_p
    os.chdir(data_directory)  # eSpeak truncates long paths
    if espeak.espeak_Initialize(AUDIO_OUTPUT_SYNCHRONOUS, 0, b".", INITIALIZE_DONT_EXIT) <= 0:
        return 1
    if espeak.espeak_SetVoiceByName(voice.encode()) != 0:
        return 1
    for line in sys.stdin.buffer:
        text = line.strip()
        cursor = ctypes.c_char_p(text)
        clauses = []
        while cursor.value is not None:
            clauses.append(
                espeak.espeak_TextToPhonemes(ctypes.byref(cursor), CHARS_UTF8, PHONEMES_IPA) or b""
            )
        os.write(sys.stdout.fileno(), b" ".join(clauses) + b"\n")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
