import pytest
from native_programs import SOURCES, build_and_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("program", "sanitizers"), [("ring_stress", "thread"), ("exact_buffers", "address,undefined")]
)
def test_native_program_passes_under_sanitizers(program, sanitizers, tmp_path):
    status, output = build_and_run(
        program, tmp_path, [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    )
    assert (status, output) == (0, "ok\n"), output


@pytest.mark.parametrize("program", SOURCES)
def test_native_program_passes_on_emulated_aarch64(program, tmp_path):
    flags, emulator = ["-O3", "-static", "-mcpu=cortex-a78ae"], ["qemu-aarch64", "-cpu", "cortex-a76"]
    assert build_and_run(program, tmp_path, flags, "aarch64-linux-gnu-g++", emulator) == (0, "ok\n")
