"""The kiosk page in Chromium against a real server, with a WAV file as its microphone."""

import re
import signal
import sys
from pathlib import Path

from helpers.cli import start_cli
from helpers.fake_openai import make_text_response
from helpers.harness import make_silence
from helpers.llama_server import run_llama_server
from kiosk_page import check_layout_at_each_viewport, open_page, pause_clock, send_typed_text
from playwright.async_api import expect
from server_process import LONG_FACT, LONG_QUESTION, SHORT_FACT, SHORT_QUESTION, ServerProcess

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
MARKUP = "<img src=x onerror=alert(1)> <b>bold</b>"


async def test_page_with_real_chat_endpoint_shows_card_at_each_viewport(bundle, synthesize_user, tmp_path):
    question = "What is the capital of Norway?"
    with (
        run_llama_server(tmp_path) as brain_url,
        ServerProcess(tmp_path, f'brain = {{ url = "{brain_url}", ledger = "ledger" }}') as server,
    ):
        speech = synthesize_user(question)
        async with open_page(server.url, tmp_path, speech, setup=lambda page: page.clock.install()) as page:
            await expect(page.locator(".detail")).to_contain_text("Oslo", timeout=90_000)
            await pause_clock(page)  # A timer would otherwise remove the finished card.
            await expect(page.locator(".assistant").last).to_contain_text("Oslo")
            await expect(page.locator(".request")).to_have_text(question)
            await expect(page.locator("#tasks .status")).to_have_text("Done")
            await check_layout_at_each_viewport(page, tmp_path, "real-endpoint")


async def test_page_sends_camera_frames_to_brain_when_enabled(bundle, brain, tmp_path):
    brain.script = lambda _: make_text_response("Done.")
    config = f'serve.camera = true\nbrain = {{ url = "{brain.url}", ledger = "ledger", send_frames = true }}'
    with ServerProcess(tmp_path, config) as server:
        async with open_page(server.url, tmp_path) as page:
            await expect(page.get_by_label("What the assistant sees")).to_be_visible()
            await page.wait_for_timeout(2500)
            await send_typed_text(page, "Please order another one of these.")
            await expect(page.locator(".detail")).to_have_text("Done.")
    assert brain.requests[-1]["messages"][-1]["content"][0]["image_url"]["url"].startswith("data:image/jpeg")


async def test_page_shows_spoken_turns_and_renders_markup_as_text(server, brain, synthesize_user, tmp_path):
    brain.script = lambda _: make_text_response(f"It says {MARKUP}")
    speech = synthesize_user(LONG_QUESTION), make_silence(5), synthesize_user(SHORT_QUESTION)
    async with open_page(server.url, tmp_path, *speech) as page:
        await expect(page.get_by_role("status")).to_have_text("Speaking")
        # The orb's level follows the audio that the worklet plays.
        await expect(page.locator("#orb")).to_have_attribute("style", re.compile(r"0\.[4-9]"))
        await expect(page.locator(".assistant:not(.live)")).to_contain_text(["The museum has", SHORT_FACT])
        await expect(page.locator(".user")).to_have_text([LONG_QUESTION, SHORT_QUESTION])
        await expect(page.locator(".interrupted")).to_have_count(1)
        await send_typed_text(page, f"Look up {MARKUP}")
        await expect(page.locator(".detail")).to_have_text(f"It says {MARKUP}")
        await expect(page.locator(".user").last).to_have_text(f"Look up {MARKUP}")
        await expect(page.locator("img, b")).to_have_count(0)
        await expect(page.get_by_label("What the assistant sees")).to_be_hidden()
        await page.get_by_role("button", name="Start over").click()
        await expect(page.locator("li")).to_have_count(0)


async def test_orb_tap_drops_brain_answer_and_frozen_server_is_reported(server, brain, tmp_path):
    brain.script = lambda _: make_text_response(f"{LONG_FACT} {LONG_FACT}")
    async with open_page(server.url, tmp_path) as page:
        status = page.get_by_role("status")
        await expect(status).to_have_text("Ready")
        await send_typed_text(page, "Book a table for two.")
        await expect(page.locator(".assistant.live")).to_contain_text("The museum has")
        await page.locator("#orb").click()
        await expect(page.locator(".interrupted")).to_have_count(1)
        await page.wait_for_timeout(2000)  # A pending announcement would restart after 0.5 s of silence.
        await expect(page.locator(".assistant", has_text="The museum")).to_have_count(1, timeout=1000)
        await expect(status).to_have_text("Ready")

        server.process.send_signal(signal.SIGSTOP)
        try:
            await expect(status).to_have_text("Not responding")
        finally:
            server.process.send_signal(signal.SIGCONT)
        await expect(status).to_have_text("Ready")


async def test_push_to_talk_defers_reply_and_page_reconnects(bundle, synthesize_user, tmp_path):
    server = ServerProcess(tmp_path, "visitors.push_to_talk = true").__enter__()
    async with open_page(server.url, tmp_path, make_silence(2), synthesize_user(SHORT_QUESTION)) as page:
        try:
            await expect(page.get_by_role("status")).to_have_text("Hold to talk")
            await page.keyboard.down("Space")
            await expect(page.locator(".user.live")).to_have_text(SHORT_QUESTION)
            await page.wait_for_timeout(2200)
            await expect(page.locator(".assistant")).to_have_count(0)
            await page.keyboard.up("Space")
            await expect(page.locator(".assistant")).to_contain_text("We close")
        finally:
            server.__exit__()
        await expect(page.get_by_role("status")).to_have_text("Reconnecting")
        await expect(page.locator("li")).to_have_count(0)
        with server:
            await expect(page.get_by_role("status")).to_have_text("Hold to talk")


async def test_cafe_example_places_allowed_order_and_shows_denied_order_as_cancelled(
    bundle, synthesize_user, tmp_path
):
    speech = (
        synthesize_user("How much is a hot chocolate?"),
        make_silence(4.5),
        synthesize_user("I would like to order two hot chocolates."),
    )
    cafe = start_cli("", 0, program=[sys.executable, EXAMPLES_DIRECTORY / "cafe_kiosk.py"])
    try:
        async with open_page(cafe.stdout.readline().split()[-1], tmp_path, *speech) as page:
            await expect(page.locator(".assistant").last).to_contain_text(
                "Two hot chocolates, is that right?"
            )
            await page.get_by_role("button", name="Allow").dblclick()
            await expect(page.locator("[data-status=completed] .detail")).to_contain_text("It comes to $7.00")
            await send_typed_text(page, "Place a new order for one tea.")
            await page.get_by_role("button", name="Deny").click()
            await expect(page.locator("#tasks .status").last).to_have_text("Cancelled")
            await expect(page.locator(".detail").last).to_contain_text("not carried out")
    finally:
        cafe.send_signal(signal.SIGINT)
    assert cafe.communicate()[0] == "Order: 2 x hot chocolate\n"
