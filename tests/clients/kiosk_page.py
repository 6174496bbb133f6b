"""Opens the kiosk page in Chromium, and checks its layout."""

import shutil
from contextlib import asynccontextmanager

import numpy as np
from helpers.cli import write_wav
from helpers.harness import make_silence
from playwright.async_api import async_playwright, expect

VIEWPORTS = (320, 568), (800, 480), (844, 390), (1080, 1920), (1920, 1080)
MIN_CAPTION_LINES = 3
# The labels of the visible buttons and inputs that are clipped, covered, or smaller than 44 px.
FIND_UNUSABLE_CONTROLS = """() => [...document.querySelectorAll("button, input")].filter((control) => {
  const { left, right, top, bottom, width, height } = control.getBoundingClientRect();
  const [x, y] = [left + width / 2, top + height / 2];
  const edges = [[left + 2, y], [right - 2, y], [x, top + 2], [x, bottom - 2]];
  const isExposed = edges.every((point) => control.contains(document.elementFromPoint(...point)));
  return control.checkVisibility() && !(isExposed && Math.min(width, height) >= 44);
}).map((control) => control.id || control.textContent)"""
COUNT_CAPTION_LINES = """() => document.getElementById("transcript").clientHeight
  / parseFloat(getComputedStyle(document.querySelector("#captions li")).lineHeight)"""

expect.set_options(timeout=30_000)


@asynccontextmanager
async def open_page(url, directory, *audio_segments, setup=None):
    """Yield the page, with `audio_segments` as its microphone. `setup(page)` runs before the page loads.

    Fails if the page raised an error or requested a URL outside `url`.
    """
    samples = np.concatenate([make_silence(1.5), *audio_segments, make_silence(1)])
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={write_wav(directory / 'microphone.wav', samples)}%noloop",
    ]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags, ignore_default_args=["--hide-scrollbars"]
        )
        page = await browser.new_page(viewport={"width": 480, "height": 854}, reduced_motion="reduce")
        page_errors, requested_urls = [], []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("request", lambda request: requested_urls.append(request.url))
        if setup:
            await setup(page)
        await page.goto(url)
        yield page
        assert not page_errors
        assert all(requested_url.startswith(url) for requested_url in requested_urls)


async def send_typed_text(page, text):
    await page.get_by_label("Type a message").fill(text)
    await page.keyboard.press("Enter")


async def pause_clock(page):
    """Stop the page's timers. Requires `page.clock.install()` before the page loads."""
    await page.clock.pause_at(await page.evaluate("Date.now()") / 1000 + 5)


async def check_layout_at_each_viewport(page, screenshot_directory, name):
    """Assert that the card, the captions and every control are usable, and save a screenshot at each size."""
    for width, height in VIEWPORTS:
        await page.set_viewport_size({"width": width, "height": height})
        await page.screenshot(path=screenshot_directory / f"{name}-{width}x{height}.png")
        assert await page.evaluate(FIND_UNUSABLE_CONTROLS) == [], (width, height)
        assert await page.evaluate(COUNT_CAPTION_LINES) >= MIN_CAPTION_LINES, (width, height)
        await expect(page.locator("#tasks li").first).to_be_in_viewport(ratio=0.99)
        await expect(page.get_by_role("status")).to_be_in_viewport(ratio=0.99)
        await expect(page.locator("#captions li").last).to_be_in_viewport()
