"""The state machine under every order of signals that a Listener, the playback and an application can send."""

from collections import Counter
from typing import get_args

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from duplexrt import events
from duplexrt.config import Turns
from duplexrt.duplex.signals import (
    BackchannelDetected,
    EndpointPrediction,
    EnergyOnset,
    GuidanceText,
    InterimTranscript,
    ModelInterrupted,
    SpeechPaused,
    SpeechStarted,
    StopCommandDetected,
    Turn,
    UnpromptedReply,
    UtteranceType,
)
from duplexrt.duplex.state_machine import (
    ActionType,
    ControlSignal,
    DuplexState,
    PrepareReply,
    PushToTalk,
    Signal,
    SpeakText,
    TextInput,
    Tick,
    apply_signal,
    is_signal_deferred,
)
from duplexrt.utils.arrays import ms_to_samples, samples_to_seconds

UTTERANCE_TYPES = {
    "word": UtteranceType.COMPLETE,
    "noise": UtteranceType.COMPLETE,
    "fragment": UtteranceType.FRAGMENT,
    "backchannel": UtteranceType.BACKCHANNEL,
    "low_confidence": UtteranceType.LOW_CONFIDENCE,
}


class StateMachineModel(RuleBasedStateMachine):
    """Models the Listener and the playback. Every word is unique, so that a lost or duplicated one is detected."""

    def __init__(self, signal_counts):
        super().__init__()
        self.signal_counts = signal_counts
        self.state = DuplexState()
        self.listener_phase = "closed"  # One of closed, speaking, paused and predicted.
        self.turn_words = []
        self.word_count = 0
        self.unreported_words, self.unanswered_words, self.answered_words = set(), set(), set()
        self.reply_words = None  # The words of the turn that the current reply answers.
        self.is_released = self.is_paused = self.is_backchannel_playing = False

    def send_signal(self, signal):
        self.signal_counts[signal if isinstance(signal, ControlSignal) else type(signal)] += 1
        self.state, actions = apply_signal(self.state, signal, Turns())
        for action in actions:
            self.execute_action(action)
        return actions

    def execute_action(self, action):
        match action:
            case PrepareReply() | SpeakText():
                assert self.reply_words is None, "two replies exist at once"
                self.reply_words = (
                    set(action.turn.text.split()) if isinstance(action, PrepareReply) else set()
                )
            case ActionType.PREPARE_ANNOUNCEMENT | UnpromptedReply(is_backchannel=False):
                assert (self.reply_words, self.listener_phase) == (None, "closed"), "a turn or reply is open"
                self.reply_words = set()
            case UnpromptedReply():
                assert not (self.is_released or self.is_backchannel_playing), "two players share the ring"
                self.is_backchannel_playing = True
            case ActionType.END_BACKCHANNEL:
                assert self.is_backchannel_playing
                self.is_backchannel_playing = False
            case ActionType.RELEASE_REPLY:
                assert self.reply_words is not None
                assert not (self.is_released or self.is_backchannel_playing), "two players share the ring"
                assert self.listener_phase != "speaking", "the reply starts during user speech"
                assert not self.state.is_button_pressed
                self.is_released = True
            case ActionType.END_REPLY:
                assert self.is_released
                assert not self.reply_words & self.answered_words, "a turn is answered twice"
                self.answered_words |= self.reply_words
                self.reply_words, self.is_released = None, False
            case ActionType.DISCARD_REPLY:
                assert self.reply_words is not None
                self.reply_words, self.is_released = None, False
            case ActionType.PAUSE_PLAYBACK | ActionType.RESUME_PLAYBACK:
                self.is_paused = action is ActionType.PAUSE_PLAYBACK
            case ActionType.CLOSE_TURN:
                self.listener_phase, self.turn_words = "closed", []
            case events.UserTurn(text=text):
                for word in text.split():
                    if word.startswith("w"):
                        self.unreported_words.remove(word)

    def create_word(self):
        self.word_count += 1
        word = f"w{self.word_count}"
        self.unreported_words.add(word)
        self.unanswered_words.add(word)
        return word

    def drop_words(self, words):
        self.unreported_words.difference_update(words)
        self.unanswered_words.difference_update(words)

    def assert_idle(self):
        assert (self.state.is_busy, self.reply_words, self.is_paused) == (False, None, False)

    @property
    def now_s(self):
        return samples_to_seconds(self.state.now_samples)

    @rule(duration_ms=st.sampled_from([0, 10, 300, 430, 1000, 2500]) | st.integers(0, 2100))
    def advance_clock(self, duration_ms):
        self.send_signal(Tick(self.state.now_samples + ms_to_samples(duration_ms)))

    @precondition(lambda self: self.listener_phase != "speaking")
    @rule()
    def start_speech(self):
        self.listener_phase = "speaking"
        self.send_signal(SpeechStarted())

    @precondition(lambda self: self.listener_phase == "speaking")
    @rule(word_count=st.integers(0, 3), is_barge_in=st.booleans())
    def send_interim_transcript(self, word_count, is_barge_in):
        self.turn_words += [self.create_word() for _ in range(word_count)]
        self.send_signal(InterimTranscript(" ".join(self.turn_words), is_barge_in and bool(self.turn_words)))

    @precondition(lambda self: self.listener_phase == "speaking")
    @rule(utterance=st.sampled_from(list(UTTERANCE_TYPES)), lag_ms=st.sampled_from([0, 200, 3000]))
    def pause_speech(self, utterance, lag_ms):
        if utterance in ("word", "fragment"):
            self.turn_words.append(self.create_word())
        text, utterance_type = " ".join(self.turn_words), UTTERANCE_TYPES[utterance]
        if utterance in ("backchannel", "low_confidence"):
            if self.turn_words:
                utterance_type = UtteranceType.COMPLETE
            else:
                text = f"okay{self.signal_counts.total()}"
        self.listener_phase = "paused"
        speech_end_samples = self.state.now_samples - ms_to_samples(lag_ms)
        self.send_signal(SpeechPaused(Turn(text), speech_end_samples, utterance_type))

    @precondition(lambda self: self.listener_phase == "paused")
    @rule(probability=st.floats(0, 1))
    def predict_endpoint(self, probability):
        self.listener_phase = "predicted"
        self.send_signal(EndpointPrediction(probability))

    @precondition(lambda self: self.listener_phase in ("paused", "predicted"))
    @rule()
    def detect_energy_onset(self):
        self.send_signal(EnergyOnset())

    @precondition(lambda self: self.listener_phase == "closed")
    @rule()
    def detect_backchannel(self):
        self.send_signal(BackchannelDetected())

    @precondition(lambda self: self.listener_phase == "speaking")
    @rule()
    def detect_stop_command(self):
        actions = self.send_signal(StopCommandDetected())
        assert actions == [events.UserStop(self.now_s), ActionType.CANCEL_TOOL_CALLS]

    @precondition(lambda self: self.listener_phase == "speaking")
    @rule()
    def send_guidance_text(self):
        assert self.send_signal(GuidanceText("b", "a b")) == [events.UserWords(self.now_s, "b", "a b")]

    @rule()
    def interrupt_model(self):
        was_released = self.is_released
        assert (ActionType.END_REPLY in self.send_signal(ModelInterrupted())) == was_released

    @rule(is_backchannel=st.booleans())
    def offer_unprompted_reply(self, is_backchannel):
        is_acceptable = not (self.is_released if is_backchannel else self.state.is_busy)
        signal = UnpromptedReply(0, is_backchannel)
        assert (signal in self.send_signal(signal)) == is_acceptable

    @precondition(lambda self: self.is_backchannel_playing)
    @rule()
    def finish_backchannel(self):
        self.send_signal(ControlSignal.BACKCHANNEL_PLAYED)
        assert not self.is_backchannel_playing

    @precondition(lambda self: self.is_released and not self.is_paused)
    @rule()
    def finish_reply(self):
        self.send_signal(ControlSignal.REPLY_PLAYED)

    @precondition(lambda self: self.is_released)
    @rule()
    def reach_reply_ending(self):
        self.send_signal(ControlSignal.REPLY_ENDING)

    @rule(is_pressed=st.booleans())
    def set_button(self, is_pressed):
        self.send_signal(PushToTalk(is_pressed))

    @rule()
    def type_turn(self):
        self.send_signal(TextInput(self.create_word()))

    @rule()
    def speak_text(self):
        self.send_signal(SpeakText("Hello."))

    @rule()
    def offer_announcement(self):
        self.send_signal(ControlSignal.ANNOUNCEMENT_READY)

    @precondition(lambda self: self.is_released)
    @rule()
    def answer_prompt(self):
        actions = self.send_signal(ControlSignal.PROMPT_ANSWERED)
        assert ActionType.END_REPLY in actions
        assert ActionType.DROP_ANNOUNCEMENTS not in actions

    @rule()
    def interrupt_reply(self):
        self.drop_words([queued_input.text for queued_input in self.state.queued_inputs])
        assert ActionType.DROP_ANNOUNCEMENTS in self.send_signal(ControlSignal.INTERRUPT)
        assert not self.is_released

    @precondition(lambda self: self.listener_phase != "closed")
    @rule()
    def drop_turn(self):
        self.drop_words([*self.turn_words, *self.state.turn_prefix.text.split()])
        self.send_signal(ControlSignal.DROP_TURN)
        assert (self.listener_phase, self.state.user_state) == ("closed", "idle")

    @rule(signal=st.sampled_from([ControlSignal.RESET, ControlSignal.CLOSE]))
    def reset_conversation(self, signal):
        actions = self.send_signal(signal)
        assert ActionType.CLEAR_HISTORY in actions
        assert (events.Forgotten(self.now_s) in actions) == (signal is ControlSignal.RESET)
        self.set_button(False)
        self.unreported_words, self.unanswered_words = set(), set()
        self.assert_idle()
        assert not self.is_backchannel_playing

    @invariant()
    def check_only_released_reply_is_paused(self):
        assert self.is_released or not self.is_paused

    def teardown(self):
        """With no further input, the state becomes idle, and every word is reported once and answered."""
        self.set_button(False)
        if self.listener_phase == "speaking":
            self.pause_speech("noise", 0)
        if self.listener_phase == "paused":
            self.predict_endpoint(0)
        for _ in range(len(self.state.queued_inputs) + 2):
            self.advance_clock(10_000)
            if self.is_released and not self.is_paused:
                self.finish_reply()
        self.assert_idle()
        assert not self.unreported_words
        assert self.unanswered_words <= self.answered_words


def test_apply_signal_keeps_invariants_for_every_signal_in_any_order():
    signal_counts = Counter()
    run_state_machine_as_test(
        lambda: StateMachineModel(signal_counts), settings=settings(max_examples=500, stateful_step_count=50)
    )
    assert set(signal_counts) == {*get_args(Signal), *ControlSignal} - {ControlSignal}


@pytest.mark.parametrize(("noise_ms", "expected_delay_ms"), [(0, 0), (400, 0), (500, 50), (9000, 150)])
def test_energy_onset_at_deadline_delays_endpoint_by_at_most_150_ms(noise_ms, expected_delay_ms):
    state = DuplexState()
    for signal in SpeechStarted(), SpeechPaused(Turn("Hello?"), 0), EndpointPrediction(1, ms_to_samples(500)):
        state, _ = apply_signal(state, signal, Turns())
    while not state.is_replying:
        if state.now_samples < ms_to_samples(noise_ms):
            state, _ = apply_signal(state, EnergyOnset(), Turns())
        state, _ = apply_signal(state, Tick(state.now_samples + ms_to_samples(10)), Turns())
    assert state.now_samples == ms_to_samples(500 + expected_delay_ms)


def test_prompt_answered_ends_reply_and_keeps_queued_text():
    state = DuplexState(is_replying=True, queued_inputs=(SpeakText("Welcome."),))
    _, actions = apply_signal(state, ControlSignal.PROMPT_ANSWERED, Turns())
    assert actions == [ActionType.END_REPLY, SpeakText("Welcome."), ActionType.RELEASE_REPLY]


def test_is_signal_deferred_only_for_typed_turn_during_routing():
    assert is_signal_deferred(TextInput("Hello."), is_routing=True)
    assert not is_signal_deferred(TextInput("Hello."), is_routing=False)
    assert not is_signal_deferred(ControlSignal.INTERRUPT, is_routing=True)
