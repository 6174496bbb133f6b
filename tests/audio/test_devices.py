"""`duplexrt talk` through PyAudio, on a real sound server."""

import re
import signal
import socket
import subprocess
import time

import psutil
import pytest
from helpers.cli import read_events, run_cli, run_cli_expect_error, start_cli, wait_until, write_wav
from helpers.harness import LONG_REPLY
from helpers.sound_server import PulseAudioServer

from duplexrt.audio.files import read_audio
from duplexrt.models.whisper import Whisper, WhisperStream

pytestmark = pytest.mark.real_time


@pytest.fixture
def server(tmp_path, bundle):
    server = PulseAudioServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def start_talk(server, tmp_path):
    """Return a function that starts `duplexrt talk` and waits for the greeting to start_process."""
    processes = []

    def start_process(greeting, microphone="pulse", speaker="PULSE", **environment):
        (tmp_path / "kiosk.toml").write_text(f'[devices]\nmicrophone = "{microphone}"\nspeaker = "{speaker}"')
        options = ["--config", tmp_path / "kiosk.toml", "--greeting", greeting, "-o", tmp_path]
        processes.append(start_cli("talk", *options, env=server.environment | environment))
        wait_until(lambda: read_events(tmp_path, "reply.started"))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def test_talk_answers_microphone_question_on_speaker(
    server, start_talk, tmp_path, synthesize_user, bundle, engine
):
    process = start_talk("Hello.")
    wait_until(lambda: read_events(tmp_path, "reply.ended"))
    recorder = server.spawn_process(
        "parec", "-d", "speaker.monitor", "--latency-msec=20", "--file-format=wav", tmp_path / "speaker.wav"
    )
    server.play_into_microphone(
        write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of France?"))
    )
    wait_until(lambda: len(read_events(tmp_path, "reply.ended")) == 2)
    process.send_signal(signal.SIGINT)
    # A loaded machine can log underruns.
    error_lines = [line for line in process.communicate()[1].splitlines() if "underrun" not in line]
    assert (error_lines, process.returncode) == ([], 0)
    recorder.terminate()
    recorder.wait()
    asr = WhisperStream(Whisper(engine, bundle.get_model_directory("recogniser")), "en")
    assert "Paris" in asr.transcribe(read_audio(tmp_path / "speaker.wav", 16_000)).text


@pytest.mark.alone
def test_talk_with_loopback_is_interrupted_only_by_user_speech(server, start_talk, tmp_path, synthesize_user):
    server.enable_loopback()
    start_talk(f"{LONG_REPLY} {LONG_REPLY}")
    wait_until(lambda: any("leave" in event["text"] for event in read_events(tmp_path, "reply.progress")))
    assert not read_events(tmp_path, "user.turn")
    server.play_into_microphone(
        write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of France?"))
    )
    wait_until(lambda: len(read_events(tmp_path, "reply.ended")) == 2)
    assert [event["interrupted"] for event in read_events(tmp_path, "reply.ended")] == [True, False]
    (turn,) = read_events(tmp_path, "user.turn")
    assert re.fullmatch(r"What\W+is the capital of France\?", turn["text"], re.IGNORECASE)


def test_output_stream_stays_active_while_idle(server, start_talk, tmp_path):
    start_talk("Hello.")
    wait_until(lambda: read_events(tmp_path, "reply.ended"))
    time.sleep(2)
    assert server.count_playing_streams() == 1
    assert not read_events(tmp_path, "device.changed")


def test_talk_after_stall_does_not_busy_loop(start_talk, tmp_path):
    process = psutil.Process(start_talk("Hello.").pid)
    wait_until(lambda: read_events(tmp_path, "reply.ended"))
    for stall_s in 0.05, 0.07, 0.11, 0.15, 0.09, 0.13:  # Each stall shifts the phase between the two streams.
        process.suspend()
        time.sleep(stall_s)
        process.resume()
        time.sleep(0.3)
    assert process.cpu_percent(2) < 30


@pytest.mark.parametrize(("rate_hz", "channels"), [(44_100, 6), (48_000, 1)])
def test_talk_selects_rate_of_fixed_rate_device(start_talk, tmp_path, rate_hz, channels):
    """JACK's dummy backend supports a single rate. Its input is silent, so the test checks the clock."""
    name = f"duplexrt-{tmp_path.name[-8:]}"
    command = f"jackd --no-realtime -n {name} -d dummy -r {rate_hz} -C {channels} -p 1024"
    with subprocess.Popen(
        command.split(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as jack_process:
        try:
            subprocess.run(["jack_wait", "-w", "-t", "20", "-s", name], check=True, capture_output=True)
            start_talk("Hello, and welcome to the museum.", "system", "system", JACK_DEFAULT_SERVER=name)
            wait_until(lambda: read_events(tmp_path, "reply.ended"))
        finally:
            jack_process.terminate()
    started, ended = read_events(tmp_path, "reply.started")[0], read_events(tmp_path, "reply.ended")[0]
    assert 1.5 < ended["t"] - started["t"] < 3.5
    assert not ended["interrupted"]


def test_missing_device_error_lists_available_devices(server, tmp_path):
    (tmp_path / "kiosk.toml").write_text('[devices]\nmicrophone = "Acme USB"')
    message = run_cli_expect_error("talk", "--config", tmp_path / "kiosk.toml", env=server.environment)
    assert "no microphone `Acme USB`" in message
    assert "`pulse`" in message


@pytest.mark.parametrize("failure_mode", ["unplugged", "frozen"])
def test_lost_device_stops_watchdog_and_reconnects(
    server, start_talk, tmp_path, synthesize_user, failure_mode
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(tmp_path / "notify"))
        notify_socket.settimeout(30)
        start_talk("Hello.", NOTIFY_SOCKET=str(tmp_path / "notify"))
        assert notify_socket.recv(99) == b"READY=1"
        assert notify_socket.recv(99).startswith(b"WATCHDOG=1")
        if failure_mode == "unplugged":
            server.stop()
        else:
            server.set_frozen(True)
        wait_until(lambda: b"WATCHDOG" not in notify_socket.recv(99))
        wait_until(lambda: read_events(tmp_path, "device.changed"))
        if failure_mode == "unplugged":
            server.start()
        else:
            server.set_frozen(False)
        wait_until(lambda: b"WATCHDOG" in notify_socket.recv(99))
    wait_until(
        lambda: [event["connected"] for event in read_events(tmp_path, "device.changed")] == [False, True]
    )
    server.play_into_microphone(
        write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of France?"))
    )
    wait_until(lambda: any("Paris" in event["text"] for event in read_events(tmp_path, "reply.ended")))


def test_doctor_with_loopback_reports_echo_delay_and_model_timings(server, tmp_path):
    server.enable_loopback()
    report = run_cli("doctor", env=server.environment)
    assert 20 < int(re.search(r"ok +echo +(\d+) ms", report)[1]) < 400
    assert len(re.findall(r"^ok .* cpu, [\d.]+ ms for", report, re.MULTILINE)) == 7


def test_doctor_fails_on_silent_microphone(server, tmp_path):
    process = start_cli(
        "doctor", "--bundle", tmp_path, env=server.environment
    )  # No bundle, to skip the models.
    assert re.search(
        r"^FAIL +microphone +it is silent.*devices.microphone", process.communicate()[0], re.MULTILINE
    )


def test_doctor_reports_conflicting_packages(tmp_path, bundle):
    (info := tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    process = start_cli("doctor", "--no-sound", cwd=tmp_path)
    assert "uninstall both" in process.communicate()[0]
    assert process.returncode == 1
