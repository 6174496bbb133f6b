"""Image decoding, frame buffering, video sources, and the frames that a brain receives."""

import base64
import io
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from helpers.cli import run_cli_expect_error, wait_until, write_wav
from helpers.fake_openai import make_text_response, serve_fake_openai
from helpers.harness import make_silence, open_harness
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from duplexrt import Config, open_assistant, watching
from duplexrt.config import BrainSettings
from duplexrt.dialogue.vision_intent import is_vision_query
from duplexrt.errors import PictureError
from duplexrt.video import frames
from duplexrt.video.frames import Frame, FrameBuffer, decode_image
from duplexrt.video.sources import stream_video

RED_WHITE_PIXELS = np.repeat(np.array([[[255, 0, 0], [255, 255, 255]]], np.uint8), 32, axis=1).repeat(
    32, axis=0
)


def encode_image(image, image_format, **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_gray_image(level):
    return np.full((48, 64, 3), level, np.uint8)


def test_decode_image_gives_same_pixels_for_every_encoding(tmp_path):
    image, exif = Image.fromarray(RED_WHITE_PIXELS), Image.Exif()
    exif[0x0112] = 6
    rotated_jpeg = encode_image(image.rotate(90, expand=True), "JPEG", exif=exif, quality=95)
    transparent_pixels = np.dstack([RED_WHITE_PIXELS & np.uint8([255, 0, 0]), 255 - RED_WHITE_PIXELS[..., 1]])
    for source in (
        image,
        transparent_pixels,
        rotated_jpeg,
        encode_image(image.convert("P"), "GIF"),
        encode_image(image.convert("CMYK"), "JPEG"),
    ):
        assert np.abs(decode_image(source).astype(int) - RED_WHITE_PIXELS).mean() < 5
    assert (
        decode_image(encode_image(Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), "PNG"))[0, 0].tolist()
        == [128] * 3
    )
    assert decode_image(encode_image(image.resize((4000, 2000)), "JPEG")).shape == (384, 768, 3)
    (tmp_path / "rotated.jpg").write_bytes(rotated_jpeg)
    with watching(SimpleNamespace(now_s=0, see=(delivered := []).append), tmp_path / "rotated.jpg"):
        assert np.abs(delivered[0].astype(int) - RED_WHITE_PIXELS).mean() < 9


@pytest.mark.parametrize(
    ("source", "expected_error"),
    [
        (b"", "not one of JPEG"),
        (encode_image(Image.fromarray(RED_WHITE_PIXELS), "PNG")[:60], "truncated"),
        (encode_image(Image.new("1", (9000, 9000)), "PNG"), "the limit is"),
        (np.zeros((3, 48, 64), np.uint8), "must be uint8"),
        (np.zeros((48, 64, 3)), "must be uint8"),
    ],
    ids=range(5),
)
def test_decode_image_error_names_cause(source, expected_error):
    with pytest.raises(PictureError, match=expected_error):
        decode_image(source)


def test_talk_rejects_invalid_video_source(tmp_path):
    audio_path = write_wav(tmp_path / "audio.wav", make_silence(1))
    for path, expected_error in (
        (tmp_path / "none.mp4", "No such file"),
        (audio_path, "no video frames"),
        ("/dev/null", "cannot read"),
    ):
        assert expected_error in run_cli_expect_error("talk", audio_path, "--video", path)


@given(st.lists(st.integers(0, 20_000), min_size=1, max_size=99), st.integers(0, 60_000))
def test_frame_buffer_is_bounded_and_ends_with_newest_frame(gaps_samples, lookback_samples):
    buffer = FrameBuffer()
    for timestamp_samples in np.cumsum(gaps_samples).tolist():
        buffer.add_frame(newest := Frame(timestamp_samples, None))
    first, *later = recent_frames = buffer.get_frames_since(timestamp_samples - lookback_samples)
    assert recent_frames[-1] is newest
    assert len(buffer.get_frames_since(-1)) <= frames.MAX_BUFFERED_FRAMES
    assert all(frame.timestamp_samples > timestamp_samples - lookback_samples for frame in later)
    assert (
        first.timestamp_samples <= timestamp_samples - lookback_samples
        or first is buffer.get_frames_since(-1)[0]
    )


def test_stream_video_delivers_frames_on_given_clock(tmp_path):
    with av.open(tmp_path / "video.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=1, width=64, height=48, pix_fmt="bgr0")
        for second in range(4):
            frame = av.VideoFrame.from_ndarray(make_gray_image(50 * second), "rgb24")
            frame.pts, frame.time_base = 100 + second, Fraction(1)
            container.mux(stream.encode(frame))
    levels = []
    clock = SimpleNamespace(now_s=7)
    with stream_video(
        tmp_path / "video.mkv", lambda pixels: levels.append(pixels[0, 0, 0]), lambda: clock.now_s
    ):
        clock.now_s = 9.5
        wait_until(lambda: len(levels) == 3)
    assert levels == [0, 50, 100]


@pytest.mark.parametrize("send_frames", [False, True])
async def test_task_receives_request_frames_only_with_send_frames(
    bundle, synthesize_user, tmp_path, send_frames
):
    with serve_fake_openai() as endpoint:
        endpoint.script = lambda _: make_text_response("Done.")
        brain = BrainSettings(url=endpoint.url, ledger=str(tmp_path / "ledger"), send_frames=send_frames)
        async with open_assistant(Config(brain=brain)) as assistant, open_harness(assistant) as harness:
            request = np.array_split(synthesize_user("Please order me another one of these."), 2)
            for level, audio in zip(
                [0, 60, 120, 180], [make_silence(1), make_silence(1), *request], strict=True
            ):
                harness.conversation.see(make_gray_image(level))
                await harness.push_audio(audio)
            await harness.wait_until_spoken("Done.")
    content = endpoint.requests[0]["messages"][-1]["content"]
    if not send_frames:
        assert content == "Please order me another one of these."
        return
    sent_images = [
        decode_image(base64.b64decode(part["image_url"]["url"].split(",")[1])) for part in content[:-1]
    ]
    assert [pixels[0, 0, 0] for pixels in sent_images] == [60, 120, 180]


def test_is_vision_query_matches_only_explicit_visual_questions():
    vision_queries = (
        "What am I holding",
        "What does this sign say?",
        "Who is this?",
        "What colour is my hat?",
        "我穿的是什么颜色",
    )
    other_turns = (
        "What time is my flight?",
        "What floor is this?",
        "Can you see if my order is ready?",
        "Where do I look for my gate?",
        "I'm carrying a suitcase, where are the lockers?",
        "Where is the photo booth?",
        "Yes, delete the photo.",
        "可以打印照片吗",
        "这是什么意思",
    )
    assert tuple(filter(is_vision_query, vision_queries + other_turns)) == vision_queries
