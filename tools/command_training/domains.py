"""The tools of the domains that the command heads are trained on. `commands.txt` has their utterances."""

from collections.abc import Callable
from enum import Enum
from typing import Annotated, Literal

from msgspec import Meta

Count = Annotated[int, Meta(ge=1, le=10)]
Percent = Annotated[int, Meta(ge=0, le=100)]
Station = Literal["airport", "central station", "harbour", "old town", "university"]
Bed = Literal["lawn", "vegetable_patch", "greenhouse", "rose_bed"]


class Seat(Enum):
    DRIVER = "driver"
    PASSENGER = "passenger"
    REAR = "rear"


def order_pizza(
    topping: Literal["margherita", "pepperoni", "hawaiian", "four cheese"],
    size: Literal["small", "medium", "large"] = "medium",
    count: Count = 1,
    extra_cheese: bool = False,
) -> None:
    """Send a pizza order to the oven."""


def order_drink(
    drink: Literal["cola", "lemonade", "orange juice", "water"], count: Count = 1, ice: bool = True
) -> None:
    """Add a cold drink to the order."""


def call_waiter() -> None:
    """Ask a member of staff to come to the table."""


def print_ticket(
    destination: Station,
    origin: Station | None = None,
    count: Count = 1,
    fare: Literal["adult", "child"] = "adult",
) -> None:
    """Sell a tram ticket."""


def top_up_card(amount: Annotated[float, Meta(gt=0, le=200)]) -> None:
    """Add credit in euros to a travel card."""


def print_receipt() -> None:
    """Print the receipt for the last purchase."""


def play_music(genre: Literal["jazz", "rock", "classical", "hip hop"], shuffle: bool = False) -> None:
    """Start playing a genre."""


def set_volume(level: Percent) -> None:
    """Set how loud the speaker is."""


def skip_track(count: Count = 1) -> None:
    """Jump to the next song."""


def seek(seconds: float) -> None:
    """Move through the current track. Negative seconds go back."""


def set_subtitles(enabled: bool) -> None:
    """Show or hide the captions."""


def preheat_oven(
    celsius: Annotated[int, Meta(ge=50, le=250)], mode: Literal["fan", "grill", "bake"] = "bake"
) -> None:
    """Heat the oven to a temperature."""


def start_timer(minutes: Annotated[float, Meta(gt=0, le=600)]) -> None:
    """Start a countdown."""


def dispense_water(millilitres: Annotated[int, Meta(ge=10, le=2000)], hot: bool = False) -> None:
    """Pour water from the tap."""


def set_hood(speed: Literal["off", "low", "medium", "high"]) -> None:
    """Set the extractor fan."""


def pan_camera(
    direction: Literal["left", "right"], degrees: Annotated[float, Meta(gt=0, le=360)] = 30
) -> None:
    """Rotate the camera horizontally."""


def slide_dolly(
    direction: Literal["forward", "backward"], distance_m: Annotated[float, Meta(gt=0, le=8)]
) -> None:
    """Move the camera along its rail."""


def go_to_preset(preset: Literal["stage", "audience", "lectern", "wide_shot"]) -> None:
    """Point the camera at a saved position."""


def set_recording(on: bool) -> None:
    """Start or end the video recording."""


def take_snapshot() -> None:
    """Save a still picture."""


def set_window(seat: Seat, percent_open: Percent) -> None:
    """Open or close a window of the car."""


def set_seat_warmer(seat: Seat, on: bool, level: Annotated[int, Meta(ge=1, le=3)] | None = None) -> None:
    """Switch a heated seat on or off."""


def set_doors(locked: bool) -> None:
    """Lock or unlock the car."""


def set_climate(degrees: Annotated[float, Meta(ge=16, le=28)]) -> None:
    """Set the air conditioning's target temperature."""


def navigate_to(place: Literal["home", "work", "petrol station", "supermarket"]) -> None:
    """Start route guidance."""


def water_plants(zone: Bed, minutes: Annotated[int, Meta(ge=1, le=120)] = 10) -> None:
    """Run the sprinklers in one zone."""


def move_gate(action: Literal["open", "close"]) -> None:
    """Operate the garden gate."""


def get_moisture(zone: Bed) -> None:
    """Report how wet the soil is."""


def park_mower() -> None:
    """Send the mower back to its shed."""


def request_item(item: Literal["towel", "pillow", "blanket", "toothbrush"], quantity: Count = 1) -> None:
    """Have housekeeping bring something to the guest."""


def call_lift(floor: Annotated[int, Meta(ge=0, le=20)]) -> None:
    """Take the elevator to a floor."""


def book_table(guests: Count, area: Literal["terrace", "bar", "dining hall"] | None = None) -> None:
    """Reserve a table in the restaurant."""


def set_do_not_disturb(on: bool = True) -> None:
    """Show the privacy sign on the door."""


DOMAINS: dict[str, list[Callable[..., None]]] = {
    "pizzeria": [order_pizza, order_drink, call_waiter],
    "tram": [print_ticket, top_up_card, print_receipt],
    "player": [play_music, set_volume, skip_track, seek, set_subtitles],
    "cooker": [preheat_oven, start_timer, dispense_water, set_hood],
    "studio": [pan_camera, slide_dolly, go_to_preset, set_recording, take_snapshot],
    "car": [set_window, set_seat_warmer, set_doors, set_climate, navigate_to],
    "garden": [water_plants, move_gate, get_moisture, park_mower],
    "hotel": [request_item, call_lift, book_table, set_do_not_disturb],
}
