"""Build and run the C++ test programs in this directory."""

import platform
import subprocess
from pathlib import Path

TEST_DIRECTORY = Path(__file__).parent
KERNELS_DIRECTORY = TEST_DIRECTORY.parents[1] / "kernels"
# NDEBUG and contraction as in the module's own build.
COMPILER_FLAGS = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-O1", "-g1", "-DNDEBUG", "-ffp-contract=fast"]

# The stress program needs only headers, and the kernels' load-time dispatch would run before TSan starts.
SOURCES = {
    "ring_stress": [TEST_DIRECTORY / "ring_stress.cpp"],
    "exact_buffers": [TEST_DIRECTORY / "exact_buffers.cpp", *sorted(KERNELS_DIRECTORY.glob("*.cpp"))],
}


def run_command(command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)


def build_and_run(name, output_directory, flags=(), compiler="c++", emulator=()):
    """Return the program's exit status and its combined stdout and stderr."""
    program = output_directory / name
    build_result = run_command(
        [
            compiler,
            *COMPILER_FLAGS,
            *flags,
            "-pthread",
            "-I",
            KERNELS_DIRECTORY,
            *SOURCES[name],
            "-o",
            program,
        ]
    )
    assert build_result.returncode == 0, build_result.stdout
    result = run_command([*emulator, program])
    if "unexpected memory mapping" in result.stdout:
        # Older TSan runtimes do not support the address randomization of newer Linux kernels.
        result = run_command(["setarch", platform.machine(), "-R", *emulator, program])
    return result.returncode, result.stdout
