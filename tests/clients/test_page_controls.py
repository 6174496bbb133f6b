"""The kiosk page's controls and layout in Chromium, with a scripted WebSocket and a paused clock."""

import json

import pytest
import pytest_asyncio
from kiosk_page import check_layout_at_each_viewport, open_page, pause_clock
from playwright.async_api import expect
from server_process import LONG_FACT, wait_until

pytestmark = pytest.mark.asyncio(loop_scope="module")

BUTTON_LOCK_MS = 1000
READY_MESSAGE = {"title": "Corner Cafe", "push_to_talk": False, "forget_after_s": 60, "healthy": True}


class ScriptedKiosk:
    """Replaces the page's WebSocket: sends it events, and records its commands."""

    def __init__(self):
        self.page, self.sockets, self._commands = None, [], []

    async def install(self, page):
        self.page = page
        # The audio worklet would otherwise send 50 frames per second through the test process.
        await page.add_init_script(
            "AudioWorkletNode.prototype.connect = AudioNode.prototype.connect = () => {}"
        )
        await page.clock.install()
        await page.route_web_socket("**/conversation?*", self._accept_socket)

    def _accept_socket(self, socket):
        self.sockets.append(socket)
        socket.on_message(self._record_command)

    def _record_command(self, message):
        if isinstance(message, str) and (command := json.loads(message))["type"] != "ping":
            self._commands.append(command)

    async def send_event(self, event_type, **fields):
        self.sockets[-1].send(json.dumps({"type": event_type, **fields}))
        await self.take_commands(keep=True)

    async def take_commands(self, keep=False):
        """Return the commands sent so far. A marker's round trip ensures that none is still in transit."""
        marker = {"type": "press", "down": "marker"}
        await self.page.evaluate("duplexrt.press('marker')")
        await wait_until(lambda: marker in self._commands)
        commands = [command for command in self._commands if command != marker]
        self._commands = commands if keep else []
        return commands

    async def request_permission(self, action):
        await self.send_event("task.updated", task="a", kind="permission", text=action)
        await expect(self.page.locator("[data-status=asking] .detail")).to_have_text(action)

    async def tap_button(self, name):
        """Click at the button's position, whether or not it is enabled."""
        await self.page.get_by_role("button", name=name).click(force=True)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def module_kiosk(server, tmp_path_factory):
    kiosk = ScriptedKiosk()
    async with open_page(server.url, tmp_path_factory.mktemp("page"), setup=kiosk.install) as page:
        await wait_until(lambda: kiosk.sockets)
        await pause_clock(page)
        yield kiosk


@pytest_asyncio.fixture(loop_scope="module")
async def kiosk(module_kiosk):
    await module_kiosk.page.set_viewport_size({"width": 480, "height": 854})
    await module_kiosk.send_event("ready", **READY_MESSAGE)
    await module_kiosk.send_event("conversation.forgotten")
    await module_kiosk.take_commands()
    return module_kiosk


async def test_second_tap_activates_neither_cancel_nor_next_request(kiosk):
    await kiosk.send_event("task.started", task="a", text="Order a tea and a cake.")
    await kiosk.request_permission("order tea")
    await kiosk.page.clock.run_for(BUTTON_LOCK_MS)
    await kiosk.tap_button("Allow")
    await kiosk.send_event("task.updated", task="a", kind="granted", text="order tea")
    await kiosk.page.clock.run_for(BUTTON_LOCK_MS // 2)
    await kiosk.tap_button("Cancel")
    await kiosk.request_permission("order cake")
    await kiosk.page.clock.run_for(BUTTON_LOCK_MS - 1)
    await kiosk.tap_button("Allow")
    assert await kiosk.take_commands() == [
        {"type": "answer", "task": "a", "action": "order tea", "allow": True}
    ]
    await kiosk.page.clock.run_for(1)
    await kiosk.tap_button("Deny")
    assert await kiosk.take_commands() == [
        {"type": "answer", "task": "a", "action": "order cake", "allow": False}
    ]


@pytest.mark.parametrize(
    ("status", "label"),
    [("completed", "Done"), ("partial", "Partly done"), ("failed", "Failed"), ("cancelled", "Cancelled")],
)
async def test_finished_card_shows_status_and_summary_and_is_green_only_if_completed(kiosk, status, label):
    await kiosk.send_event("task.started", task="a", text="Order a tea.")
    await kiosk.send_event("task.ended", task="a", status=status, text="Raw result", summary="Spoken summary")
    status_label = kiosk.page.locator("#tasks .status")
    await expect(status_label).to_have_text(label)
    await expect(kiosk.page.locator(".detail")).to_have_text("Spoken summary")
    color = await status_label.evaluate("(element) => getComputedStyle(element).color")
    assert (color == "rgb(74, 222, 128)") == (status == "completed")


@pytest.mark.parametrize("trigger", ["button", "server"])
async def test_reset_clears_draft_mute_and_undo_history(kiosk, trigger):
    page, text_box = kiosk.page, kiosk.page.get_by_label("Type a message")
    await text_box.press_sequentially("PIN 42\nPIN 43\ndraft")
    await kiosk.tap_button("Mute")
    if trigger == "button":
        await kiosk.tap_button("Start over")
    else:
        await kiosk.send_event("conversation.forgotten")
    await expect(page.get_by_role("button", name="Mute")).to_have_attribute("aria-pressed", "false")
    await text_box.focus()
    for shortcut in ["Control+Z"] * 4 + ["Control+Shift+Z"] * 4:
        assert await text_box.input_value() == ""
        await page.keyboard.press(shortcut)


async def test_typing_and_muting_report_activity(kiosk):
    await kiosk.page.get_by_label("Type a message").press_sequentially("ab")
    await kiosk.tap_button("Mute")
    assert await kiosk.take_commands() == [{"type": "activity"}] * 3


@pytest.mark.parametrize("key", ["Enter", "Space"])
async def test_orb_responds_to_keyboard(kiosk, key):
    await kiosk.page.locator("#orb").press(key)
    assert await kiosk.take_commands() == [{"type": "interrupt"}]
    await kiosk.send_event("ready", **READY_MESSAGE | {"push_to_talk": True})
    button_commands = [{"type": "press", "down": True}, {"type": "press", "down": False}]
    await kiosk.page.keyboard.down(key)
    await kiosk.page.clock.run_for(500)
    await kiosk.page.keyboard.up(key)
    assert await kiosk.take_commands() == button_commands
    await kiosk.page.keyboard.press(key)  # A tap also drops the rest of a brain's answer.
    assert await kiosk.take_commands() == [button_commands[0], {"type": "interrupt"}, button_commands[1]]


async def test_long_texts_scroll_and_buttons_stay_visible_at_each_viewport(kiosk, tmp_path):
    page = kiosk.page
    await kiosk.send_event("user.turn", text=LONG_FACT)
    await kiosk.send_event("reply.progress", text=" ".join([LONG_FACT] * 6))
    await kiosk.send_event("task.started", task="a", text=f"{LONG_FACT} {LONG_FACT}")
    await kiosk.request_permission(f"send message, text {LONG_FACT} {LONG_FACT}"[:400])
    await page.clock.run_for(BUTTON_LOCK_MS)
    await check_layout_at_each_viewport(page, tmp_path, "long-request")
    await page.set_viewport_size({"width": 320, "height": 568})
    for selector, wheel_pixels in ("#transcript", -100), (".request", 100), (".detail", 100):
        await page.locator(selector).hover()
        await page.mouse.wheel(0, wheel_pixels)
        await expect(page.locator(selector)).not_to_have_js_property("scrollTop", 0)


async def test_unhealthy_server_is_reported_and_silent_server_is_reconnected(kiosk):
    page, socket_count = kiosk.page, len(kiosk.sockets)
    for _ in range(5):
        await kiosk.send_event("pong", healthy=False)
        await page.clock.run_for(1000)
    await expect(page.get_by_role("status")).to_have_text("Not responding")
    await kiosk.send_event("pong", healthy=True)
    await expect(page.get_by_role("status")).not_to_have_text("Not responding")
    await page.get_by_label("Type a message").fill("draft")
    await page.clock.run_for(17_000)
    await wait_until(lambda: len(kiosk.sockets) > socket_count)
    await expect(page.get_by_label("Type a message")).to_have_value("draft")
    await page.clock.fast_forward(1000 * READY_MESSAGE["forget_after_s"])
    await expect(page.get_by_label("Type a message")).to_have_value("")
