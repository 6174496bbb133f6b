"""Parsing of single turns, on the tools of the training domains."""

from typing import Literal

import pytest

from duplexrt.brain.tools import TypedTool
from duplexrt.commands.choice_matching import ChoiceIndex
from duplexrt.commands.phrasing import format_confirmation, format_question
from duplexrt.commands.schema import CommandContext
from duplexrt.commands.tokens import join_tokens, tokenize_text
from train_commands import Utterance, get_tool_specs, score_utterance


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("two hundred and fifty-five", "255"),
        ("one eighty", "180"),
        ("minus three point two five", "-3.25"),
        ("a metre and a half", "1.5 metre"),
        ("three quarters of an hour", "0.75 hour"),
        ("1 hour and 5 minutes", "65 minutes"),
        ("two twelve ounce cups", "2 12 ounce cups"),
        ("1,500ml at 40%", "1500 ml at 40 percent"),
    ],
)
def test_tokenize_text_converts_number_phrases(text, expected_text):
    assert join_tokens(tokenize_text(text)) == expected_text


@pytest.mark.parametrize(
    ("domain", "text", "label"),
    [
        (
            "pizzeria",
            "Could I get a large peperoni and a lemon aid?",
            'order_pizza("pepperoni", "large"); order_drink("lemonade")',
        ),
        ("pizzeria", "Three colas, make that four.", 'order_drink("cola", 4)'),
        ("pizzeria", "Is the pepperoni spicy?", "none"),
        ("pizzeria", "My son loves lemonade.", "none"),
        ("pizzeria", "I don't fancy a cola.", "none"),
        ("pizzeria", "I'll have a margherita with", "none"),
        ("tram", "From the harbour to the airport, two tickets.", 'print_ticket("airport", "harbour", 2)'),
        ("tram", "Does this tram go to the airport?", "none"),
        ("tram", "The old town is beautiful at night.", "none"),
        ("player", "Could you turn the subtitles back on?", "set_subtitles(True)"),
        ("player", "Set the volume to a hundred percent.", "set_volume(100)"),
        ("player", "Set the volume to one hundred and ten.", "none"),
        ("player", "Jazz always makes me sleepy.", "none"),
        ("studio", "Please go back up one point two metres.", 'slide_dolly("backward", 1.2)'),
        (
            "studio",
            "Turn to the right by thirty five degrees and take a snapshot.",
            'pan_camera("right", 35); take_snapshot()',
        ),
        ("studio", "Go to the stage, no, sorry, go to the audience.", 'go_to_preset("audience")'),
        ("studio", "Turn left twenty degrees, actually make it forty.", 'pan_camera("left", 40)'),
        (
            "studio",
            "Move forward a metre and then back two metres.",
            'slide_dolly("forward", 1); slide_dolly("backward", 2)',
        ),
        ("studio", "Go to the stage, then the lectern.", 'go_to_preset("stage"); go_to_preset("lectern")'),
        ("studio", "You're right about that.", "none"),
        ("studio", "I left my bag on the stage.", "none"),
        ("studio", "Whatever happens, do not pan left.", "none"),
        ("studio", "Can you turn left by", "none"),
        ("car", "Turn the rear seat warmer on, no, off.", 'set_seat_warmer("rear", False)'),
        ("car", "Open the driver window to forty percent, wait, sixty.", 'set_window("driver", 60)'),
        (
            "car",
            "Switch on the seat warmer for the driver and the passenger.",
            'set_seat_warmer("driver", True); set_seat_warmer("passenger", True)',
        ),
        ("car", "It's chilly, could you set the temperature to twenty two point five?", "set_climate(22.5)"),
        ("car", "Put the temperature up two degrees.", "none"),
        ("car", "Open the rear window a quarter of the way.", 'set_window("rear", 25)'),
        ("car", "Are the doors locked?", "none"),
        ("car", "It was twenty degrees at work today.", "none"),
        ("garden", "Water the lawn, but don't open the gate.", 'water_plants("lawn")'),
        ("garden", "How wet is the greenhouse soil?", 'get_moisture("greenhouse")'),
        ("garden", "Who left the gate open?", "none"),
    ],
)
def test_parse_turn_returns_labelled_calls(parser, domain, text, label):
    assert score_utterance(parser, Utterance(domain, text, label)) == "right"


@pytest.mark.parametrize(
    ("domain", "text", "expected_speech"),
    [
        ("pizzeria", "Two large hawaiians.", "Two large hawaiian pizzas, is that right?"),
        ("pizzeria", "Some lemonades, please.", "How many?"),
        ("studio", "Slide backward.", "How many metres?"),
        (
            "cooker",
            "Preheat the oven to 400 degrees.",
            "That has to be a whole number from 50 to 250. How many degrees?",
        ),
    ],
)
def test_phrasing_confirms_or_asks(parser, domain, text, expected_speech):
    parsed = parser.parse_turn(text, CommandContext(get_tool_specs(domain)))
    command = parsed.open_command
    assert (format_question(command) if command else format_confirmation(parsed.commands)) == expected_speech


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [("a little bit of corn syrup", []), ("a little bit of creem", ["a little bit of cream"])],
)
def test_shared_words_do_not_make_a_different_noun_match(text, expected_values):
    def add_topping(topping: Literal["a little bit of cream", "sprinkles"]) -> None:
        """Add a topping."""

    matches = ChoiceIndex(TypedTool(add_topping).spec).find_matches(tokenize_text(text), set())
    assert [value for match in matches for _, value in match.options] == expected_values
