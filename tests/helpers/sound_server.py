"""A private PulseAudio server, with null sinks in place of a microphone and a speaker."""

import os
import signal
import subprocess

from helpers.cli import wait_until


class PulseAudioServer:
    def __init__(self, runtime_directory):
        self._socket_path = runtime_directory / "pulse"
        self.environment = os.environ | {
            "PULSE_SERVER": f"unix:{self._socket_path}",
            "PULSE_SINK": "speaker",
            "PULSE_SOURCE": "microphone.monitor",
            "PULSE_RUNTIME_PATH": str(runtime_directory),
            "PULSE_STATE_PATH": str(runtime_directory),
        }

    def start(self):
        modules = [f"module-native-protocol-unix socket={self._socket_path} auth-anonymous=1"] + [
            f"module-null-sink sink_name={name} rate=48000 channels=1 norewinds=1"
            for name in ("speaker", "microphone")
        ]
        options = ["-n", "--daemonize=no", "--exit-idle-time=-1", "--use-pid-file=no", "--disable-shm=yes"]
        self._process = self.spawn_process(
            "pulseaudio", *options, *(f"--load={module}" for module in modules)
        )
        wait_until(lambda: self.spawn_process("pactl", "info").wait() == 0)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def set_frozen(self, is_frozen):
        self._process.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def enable_loopback(self):
        """Route the speaker's output into the microphone."""
        options = ["source=speaker.monitor", "sink=microphone", "latency_msec=20", "adjust_time=0"]
        assert self.spawn_process("pactl", "load-module", "module-loopback", *options).wait() == 0

    def count_playing_streams(self):
        listing = subprocess.check_output(["pactl", "list", "sink-inputs"], env=self.environment, text=True)
        return listing.count("Corked: no")

    def play_into_microphone(self, path):
        assert self.spawn_process("paplay", "-d", "microphone", "--latency-msec=20", path).wait() == 0

    def spawn_process(self, *command):
        return subprocess.Popen(
            command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
