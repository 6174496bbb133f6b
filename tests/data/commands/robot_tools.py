"""Tool functions for a mobile service robot."""

from enum import Enum
from typing import Annotated, Literal

import msgspec


class Location(Enum):
    RECEPTION = "reception"
    KITCHEN = "kitchen"
    MEETING_ROOM = "meeting_room"
    ELEVATOR = "elevator"
    CHARGING_DOCK = "charging_dock"


def go_to_location(location: Location, speed: Literal["slow", "normal", "fast"] = "normal") -> str:
    """Navigate to a named location."""
    return f"Going to {location.value} at {speed} speed."


def drive_distance(
    direction: Literal["forward", "backward"],
    distance_m: Annotated[float, msgspec.Meta(ge=0.05, le=10)],
) -> str:
    """Drive in a straight line for a distance in meters."""
    return f"Driving {direction} {distance_m} m."


def rotate_base(
    direction: Literal["left", "right"],
    angle_deg: Annotated[int, msgspec.Meta(ge=1, le=360)] = 90,
) -> str:
    """Turn left or right by an angle in degrees."""
    return f"Turning {direction} {angle_deg} degrees."


def deliver_item(
    item: Literal["water", "coffee", "towel", "blanket"],
    quantity: Annotated[int, msgspec.Meta(ge=1, le=6)] = 1,
    destination: Location | None = None,
) -> str:
    """Bring an item to the speaker, or to a destination if one is given."""
    return f"Delivering {quantity} {item} to {destination.value if destination else 'you'}."


def set_headlight(enabled: bool) -> str:
    """Switch the headlight on or off."""
    return f"Headlight {'on' if enabled else 'off'}."


TOOLS = [go_to_location, drive_distance, rotate_base, deliver_item, set_headlight]
