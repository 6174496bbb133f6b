"""`python tools/check_gpu`: builds duplexrt and checks it on this machine's GPU, with no network.

The kernel check needs only nvcc, CuPy and NumPy. Each other step is skipped if what it needs is absent.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from step_runner import StepRunner

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
ROOT = SCRIPT_DIRECTORY.parents[1]
CLI = ("-m", "duplexrt_tools")
ENGINES = ("cuda", "tensorrt", "hybrid")
PROFILES = sorted(path.stem for path in (ROOT / "runtime/duplexrt/bundles/profiles").glob("*.toml"))
PROFILE_CONFIGS = {
    "gander": ROOT / "tests/data/gander-tiny.toml"
}  # Gander cannot be exported without a prompt.
TINY_CHECKPOINTS = {
    "gander": "gander/tiny",
    "minimind-o": "minimind-o",
    "soulx": "soulx-duplug/pretrained_models",
}
MISSING_WEIGHTS_MESSAGE = "cannot download"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/check_gpu", description=__doc__)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("gpu-report.md"), help="the report to write"
    )
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--profile", nargs="*", choices=PROFILES, default=PROFILES)
    parser.add_argument(
        "--config", nargs="+", type=Path, default=[], help="also export and check these configs"
    )
    parser.add_argument(
        "--bundle", nargs="+", type=Path, default=[], help="also check these exported bundles"
    )
    parser.add_argument(
        "--tiny-checkpoints", type=Path, metavar="DIR", help="used for profiles with no weights"
    )
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="wheels to install for this run only")
    parser.add_argument("--wav", type=Path, help="a spoken question (default: a synthesized one)")
    parser.add_argument("--gguf", type=Path, help="the LLM in GGUF format, to time in llama.cpp too")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS", help="for each step")
    return parser.parse_args()


class GpuCheck:
    def __init__(self, arguments: argparse.Namespace, scratch_directory: Path) -> None:
        self._arguments = arguments
        self._scratch_directory = scratch_directory
        self._site_directory = scratch_directory / "site"
        environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "PIP_NO_INDEX": "1",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(self._site_directory), os.environ.get("PYTHONPATH")])
            ),
            "PATH": os.pathsep.join(
                [str(Path(sys.executable).parent), os.environ["PATH"]]
            ),  # For pip's cmake.
        }
        self.runner = StepRunner(arguments.output, environment, arguments.timeout)

    def run(self) -> None:
        arguments, runner = self._arguments, self.runner
        runner.run_step("kernels", SCRIPT_DIRECTORY / "kernel_check.py")
        pip_install = (
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            self._site_directory,
        )
        if arguments.wheels:
            runner.run_step("wheels", *pip_install, *sorted(arguments.wheels.glob("*.whl")))
        runner.run_step("build", *pip_install, "--no-build-isolation", ROOT)
        for engine in arguments.engine:
            if (
                runner.run_step(f"{engine}: engine", SCRIPT_DIRECTORY / "engine_check.py", engine)
                == "skipped"
            ):
                continue
            for profile in arguments.profile:
                self._check_profile(engine, profile)
            for config_path in arguments.config:
                self._check_export(f"{engine}: {config_path}", engine, ["--config", config_path])
        for bundle_directory in arguments.bundle:
            self._check_bundle(str(bundle_directory), bundle_directory, [])

    def _check_profile(self, engine: str, profile: str) -> None:
        config_options: list[str | Path] = (
            ["--config", PROFILE_CONFIGS[profile]] if profile in PROFILE_CONFIGS else []
        )
        has_weights = self._check_export(f"{engine}: {profile}", engine, config_options, profile)
        if not has_weights and self._arguments.tiny_checkpoints and profile in TINY_CHECKPOINTS:
            source = self._arguments.tiny_checkpoints / TINY_CHECKPOINTS[profile]
            self._check_export(f"{engine}: tiny {profile}", engine, config_options, profile, source)

    def _check_export(
        self,
        name: str,
        engine: str,
        config_options: list[str | Path],
        profile: str = "",
        tiny_source: Path | None = None,
    ) -> bool:
        """Export a bundle and check it. Returns False if its weights are not on this machine."""
        options = [profile, *config_options] if profile else [*config_options]
        if tiny_source:
            options += ["--from", tiny_source]
        # A profile's own weights go to the bundle cache, where `doctor` finds each target's decoder to compare.
        if tiny_source or not profile:
            options += ["-o", Path(tempfile.mkdtemp(dir=self._scratch_directory)) / "bundle"]
        status = self.runner.run_step(
            f"{name}: export",
            *CLI,
            "export",
            *options,
            "--target",
            engine,
            skip_message=MISSING_WEIGHTS_MESSAGE,
        )
        if status == "ok":
            bundle_directory = Path(self.runner.last_output_line).expanduser()
            self._check_bundle(name, bundle_directory, config_options, is_tiny=bool(tiny_source))
        return status != "skipped"

    def _check_bundle(
        self, name: str, bundle_directory: Path, config_options: list[str | Path], is_tiny: bool = False
    ) -> None:
        options = ["--bundle", bundle_directory, *config_options]
        gguf_options = ["--gguf", self._arguments.gguf] if self._arguments.gguf else []
        self.runner.run_step(
            f"{name}: outputs and step times", *CLI, "doctor", "--no-sound", *options, *gguf_options
        )
        if self._arguments.wav:
            options += ["--wav", self._arguments.wav]
        if is_tiny:
            options.append("--random-weights")
        self.runner.run_step(f"{name}: conversation", SCRIPT_DIRECTORY / "conversation_check.py", *options)


with tempfile.TemporaryDirectory() as scratch:
    check = GpuCheck(parse_arguments(), Path(scratch))
    check.run()
    sys.exit(check.runner.print_summary())
