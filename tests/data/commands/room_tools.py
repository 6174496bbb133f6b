"""Tool functions for a room's lights, blinds and heating."""

from enum import Enum
from typing import Annotated, Literal

import msgspec


class Light(Enum):
    ALL = "all"
    CEILING = "ceiling"
    DESK = "desk"
    BEDSIDE = "bedside"


def switch_lights(on: bool, light: Light = Light.ALL) -> str:
    """Switch one light, or all lights, on or off."""
    return f"Switched {light.value} {'on' if on else 'off'}."


def set_brightness(
    brightness_percent: Annotated[int, msgspec.Meta(ge=1, le=100)],
    light: Light = Light.ALL,
) -> str:
    """Dim or brighten the lights to a percentage."""
    return f"Set {light.value} to {brightness_percent} percent."


def move_blinds(action: Literal["open", "close"], side: Literal["left", "right"] | None = None) -> str:
    """Open or close the blinds, on one side only if a side is given."""
    return f"Blinds ({side or 'both'}): {action}."


def set_temperature(temperature_c: Annotated[float, msgspec.Meta(ge=10, le=28)]) -> str:
    """Set the thermostat's target temperature in degrees Celsius."""
    return f"Target temperature is {temperature_c} C."


def boost_heating(duration_min: Annotated[int, msgspec.Meta(ge=5, le=180)] = 30) -> str:
    """Run the heating at full power for a duration in minutes."""
    return f"Boosting heating for {duration_min} minutes."


TOOLS = [switch_lights, set_brightness, move_blinds, set_temperature, boost_heating]
