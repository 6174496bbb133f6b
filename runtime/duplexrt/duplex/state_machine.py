"""Turn policy as a pure function: `apply_signal` maps a state and a signal to a new state and actions.

The endpoint deadline, barge-in, backchannel handling, turn merging and the timing of announcements are decided
here. Time is counted in samples on the conversation clock.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from duplexrt import events
from duplexrt.config import Turns
from duplexrt.duplex.signals import (
    BackchannelDetected,
    EndpointPrediction,
    EnergyOnset,
    GuidanceText,
    InterimTranscript,
    ListenerSignal,
    ModelInterrupted,
    SpeechPaused,
    SpeechStarted,
    StopCommandDetected,
    Turn,
    UnpromptedReply,
    UtteranceType,
)
from duplexrt.utils.arrays import ms_to_samples, samples_to_seconds

# A noise or a backchannel is dismissed after this much silence, and a paused reply resumes.
DISMISS_DELAY_SAMPLES = ms_to_samples(300)
# The silence that ends a turn at an end-of-turn probability of 1 and of 0.
MIN_ENDPOINT_DELAY_MS = 360
MAX_ENDPOINT_DELAY_MS = 1900
ENDPOINT_DELAY_EXPONENT = 1.7  # Above 1, so that a small uncertainty adds little delay.
# Each EnergyOnset postpones the endpoint, up to a limit that a continuous noise cannot exceed.
ONSET_HOLDOFF_SAMPLES = ms_to_samples(60)
MAX_ONSET_HOLDOFF_SAMPLES = ms_to_samples(150)
# Speech that starts this soon after an endpoint continues the same turn.
CONTINUATION_WINDOW_SAMPLES = ms_to_samples(1000)
# An announcement starts only after both sides have been silent for this long.
ANNOUNCEMENT_DELAY_SAMPLES = ms_to_samples(500)
EMPTY_TURN = Turn("")


@dataclass(frozen=True)
class Tick:
    now_samples: int


@dataclass(frozen=True)
class TextInput:
    """A typed user turn."""

    text: str


@dataclass(frozen=True)
class SpeakText:
    """As a signal, queues `text` to be spoken verbatim. As an action, prepares that reply."""

    text: str


@dataclass(frozen=True)
class PushToTalk:
    """No pause ends the turn while the button is pressed. After its release, the first pause does."""

    is_pressed: bool


class ControlSignal(Enum):
    REPLY_ENDING = auto()  # Only the decay of the reply's last word remains.
    REPLY_PLAYED = auto()
    BACKCHANNEL_PLAYED = auto()
    ANNOUNCEMENT_READY = auto()
    PROMPT_ANSWERED = auto()  # A button answered the permission prompt that is playing.
    INTERRUPT = auto()
    DROP_TURN = auto()
    RESET = auto()
    CLOSE = auto()


Signal = ListenerSignal | Tick | TextInput | SpeakText | PushToTalk | ControlSignal


@dataclass(frozen=True)
class Prefill:
    """Prefill speculatively for a turn that starts with `text`."""

    text: str
    turn_start_samples: int


@dataclass(frozen=True)
class PrepareReply:
    """Start generating a reply, and keep it inaudible until RELEASE_REPLY."""

    turn: Turn
    turn_start_samples: int
    speech_end_samples: int | None = None  # None for a typed turn.


class ActionType(Enum):
    PREPARE_ANNOUNCEMENT = auto()
    RELEASE_REPLY = auto()
    DISCARD_REPLY = auto()  # Stop the reply and commit nothing to the history.
    END_REPLY = auto()  # Stop the reply and commit its played part.
    END_BACKCHANNEL = auto()
    PAUSE_PLAYBACK = auto()
    RESUME_PLAYBACK = auto()
    CLOSE_TURN = auto()
    CANCEL_TOOL_CALLS = auto()
    DROP_ANNOUNCEMENTS = auto()
    CLEAR_HISTORY = auto()


Action = Prefill | PrepareReply | SpeakText | UnpromptedReply | ActionType | events.Event


@dataclass(frozen=True)
class DuplexState:
    now_samples: int = 0
    last_busy_samples: int = 0

    # The open user turn.
    user_state: events.UserState = "idle"
    transcript: str = ""
    turn_start_samples: int = 0
    pause: SpeechPaused | None = None
    endpoint_deadline_samples: int | None = None
    onset_holdoff_end_samples: int = 0
    prepared_turn: Turn | None = None  # The turn for which a speculative reply is being generated.
    turn_prefix: Turn = EMPTY_TURN  # The prematurely endpointed turn that the open turn continues.
    is_continuation: bool = False  # The open turn started within the continuation window.
    is_button_pressed: bool = False
    is_button_released: bool = False  # The button was released during the open turn.

    # The assistant's output.
    answered_turn: Turn | None = None  # The spoken turn that the current reply answers.
    last_endpoint_samples: int = 0
    is_replying: bool = False
    is_reply_ending: bool = False
    is_paused: bool = False
    is_backchannel_playing: bool = False
    queued_inputs: tuple[TextInput | SpeakText, ...] = ()  # Started in order, once both sides are idle.

    @property
    def is_busy(self) -> bool:
        return (
            self.user_state != "idle"
            or self.is_replying
            or self.is_button_pressed
            or bool(self.queued_inputs)
        )

    @property
    def is_reply_interruptible(self) -> bool:
        """Whether user speech now overlaps a reply. Speech over the reply's last decay is an ordinary turn."""
        return self.is_replying and not self.is_reply_ending

    @property
    def is_endpoint_due(self) -> bool:
        if self.prepared_turn and (self.is_button_pressed or self.is_button_released):
            return self.is_button_released
        if (deadline := self.endpoint_deadline_samples) is None:
            return False
        holdoff_end = min(self.onset_holdoff_end_samples, deadline + MAX_ONSET_HOLDOFF_SAMPLES)
        return self.now_samples >= max(deadline, holdoff_end)

    @property
    def is_in_continuation_window(self) -> bool:
        return self.now_samples <= self.last_endpoint_samples + CONTINUATION_WINDOW_SAMPLES

    @property
    def is_turn_final(self) -> bool:
        """Whether the last turn can no longer be merged with a continuation."""
        return self.user_state == "idle" and not self.is_in_continuation_window

    def apply_energy_onset(self) -> "DuplexState":
        return replace(self, onset_holdoff_end_samples=self.now_samples + ONSET_HOLDOFF_SAMPLES)


Transition = tuple[DuplexState, list[Action]]


def apply_signal(state: DuplexState, signal: Signal, turns: Turns) -> Transition:
    if state.user_state == "idle" and state.turn_start_samples != state.now_samples:
        state = replace(state, turn_start_samples=state.now_samples)
    state, actions = _add_user_events(state, _dispatch_signal(state, signal, turns))
    if state.is_endpoint_due:
        state, actions = _prepend_actions(actions, _add_user_events(state, _end_turn(state)))
    if (
        state.queued_inputs
        and state.user_state == "idle"
        and not (state.is_replying or state.is_button_pressed)
    ):
        state, actions = _prepend_actions(actions, _start_queued_input(state))
    return state, actions


def is_signal_deferred(signal: Signal, is_routing: bool) -> bool:
    """Return whether an application's `signal` must wait until the previous turn has been routed.

    A typed turn ends the current reply, which would drop a task request that the reply is about to make.
    """
    return is_routing and isinstance(signal, TextInput)


def compute_endpoint_delay_samples(prediction: EndpointPrediction, turns: Turns) -> int:
    """Return the duration of silence that ends the turn."""
    delay_scale = turns.patience
    if prediction.delay_samples is not None:
        return round(delay_scale * prediction.delay_samples)
    uncertainty = (1 - prediction.end_of_turn_probability) ** ENDPOINT_DELAY_EXPONENT
    delay_ms = MIN_ENDPOINT_DELAY_MS + (MAX_ENDPOINT_DELAY_MS - MIN_ENDPOINT_DELAY_MS) * uncertainty
    return ms_to_samples(delay_scale * delay_ms)


def _dispatch_signal(state: DuplexState, signal: Signal, turns: Turns) -> Transition:
    match signal:
        case Tick(now_samples):
            last_busy_samples = now_samples if state.is_busy else state.last_busy_samples
            return replace(state, now_samples=now_samples, last_busy_samples=last_busy_samples), []
        case ControlSignal():
            return _handle_control_signal(state, signal)
        case SpeechStarted():
            return _handle_speech_start(state)
        case InterimTranscript(text, is_barge_in):
            return _handle_interim_transcript(replace(state, transcript=text), is_barge_in)
        case SpeechPaused():
            return _handle_pause(replace(state, transcript=signal.turn.text, pause=signal), signal)
        case EndpointPrediction(probability) if state.prepared_turn and state.pause:
            deadline = state.pause.speech_end_samples + compute_endpoint_delay_samples(signal, turns)
            user_state: events.UserState = "complete" if probability >= 0.5 else "incomplete"
            return replace(state, user_state=user_state, endpoint_deadline_samples=deadline), []
        case EnergyOnset() if state.prepared_turn:
            return state.apply_energy_onset(), []
        case BackchannelDetected() if state.user_state == "idle":
            deadline = state.now_samples + 1
            return replace(state, user_state="backchannel", endpoint_deadline_samples=deadline), []
        case GuidanceText(new_text, recent_text):
            return state, [events.UserWords(_get_time_s(state), new_text, recent_text)]
        case StopCommandDetected():
            return state, [events.UserStop(_get_time_s(state)), ActionType.CANCEL_TOOL_CALLS]
        case ModelInterrupted():
            return _end_reply(state)
        case UnpromptedReply(is_backchannel=True) if not state.is_replying:
            state, actions = _end_backchannel(state)
            return replace(state, is_backchannel_playing=True), [*actions, signal]
        case UnpromptedReply(is_backchannel=False) if not state.is_busy:
            return _prepend_actions([signal], _release_reply(state))
        case TextInput():
            return _end_reply(replace(state, queued_inputs=(*state.queued_inputs, signal)))
        case SpeakText():
            return replace(state, queued_inputs=(*state.queued_inputs, signal)), []
        case PushToTalk(True):
            return _end_reply(replace(state, is_button_pressed=True, is_button_released=False))
        case PushToTalk(False) if state.is_button_pressed:
            return replace(state, is_button_pressed=False, is_button_released=state.user_state != "idle"), []
    return state, []


def _handle_control_signal(state: DuplexState, signal: ControlSignal) -> Transition:
    match signal:
        case ControlSignal.ANNOUNCEMENT_READY if (
            not state.is_busy and state.now_samples >= state.last_busy_samples + ANNOUNCEMENT_DELAY_SAMPLES
        ):
            return _prepend_actions([ActionType.PREPARE_ANNOUNCEMENT], _release_reply(state))
        case ControlSignal.REPLY_ENDING if state.is_replying and not state.is_paused:
            return replace(state, is_reply_ending=True, answered_turn=None), []
        case ControlSignal.REPLY_PLAYED | ControlSignal.PROMPT_ANSWERED:
            return _end_reply(state)
        case ControlSignal.BACKCHANNEL_PLAYED:
            return _end_backchannel(state)
        case ControlSignal.INTERRUPT:
            state, actions = _end_reply(replace(state, queued_inputs=()))
            return state, [*actions, ActionType.DROP_ANNOUNCEMENTS]
        case ControlSignal.DROP_TURN:
            state, actions = _discard_prepared_reply(state)
            return _prepend_actions(actions, _end_turn(state))
        case ControlSignal.RESET:
            state, actions = _reset_state(state)
            return state, [*actions, events.Forgotten(_get_time_s(state))]
        case ControlSignal.CLOSE:
            return _reset_state(state)
    return state, []


def _handle_speech_start(state: DuplexState) -> Transition:
    """Discard the speculative reply, and pause a playing reply until the speech is classified."""
    is_new_turn = state.user_state == "idle"
    if is_new_turn:
        state = replace(state, is_continuation=state.is_in_continuation_window)
    elif state.user_state == "backchannel":
        state = replace(state, is_continuation=state.is_continuation or state.is_in_continuation_window)
    state, actions = _discard_prepared_reply(
        replace(state, user_state="nonidle", pause=None, endpoint_deadline_samples=None)
    )
    if is_new_turn and not state.is_replying:
        actions.append(Prefill("", state.turn_start_samples))
    return _prepend_actions(actions, _set_paused(state, state.is_reply_interruptible))


def _handle_interim_transcript(state: DuplexState, is_barge_in: bool) -> Transition:
    if not state.is_replying:
        text = state.turn_prefix.concatenate(Turn(state.transcript)).text
        return state, [Prefill(text, state.turn_start_samples)]
    if is_barge_in:
        return _handle_barge_in(state, state.is_continuation)
    # An empty transcript resumes playback, so that a long noise does not keep the reply paused.
    return _set_paused(state, bool(state.transcript) and state.is_reply_interruptible)


def _handle_pause(state: DuplexState, pause: SpeechPaused) -> Transition:
    """Schedule the dismissal of a noise or a backchannel, or else prepare a speculative reply."""
    is_same_turn = bool(state.answered_turn) and state.is_continuation
    is_noise = not (state.transcript or state.turn_prefix.text)
    is_backchannel = pause.utterance_type is UtteranceType.BACKCHANNEL or (
        pause.utterance_type is UtteranceType.LOW_CONFIDENCE and not is_same_turn
    )
    if is_noise or (is_backchannel and state.is_reply_interruptible):
        deadline = max(pause.speech_end_samples + DISMISS_DELAY_SAMPLES, state.now_samples + 1)
        user_state = "backchannel" if state.transcript else state.user_state
        return replace(state, user_state=user_state, endpoint_deadline_samples=deadline), []
    state, actions = _handle_barge_in(state, is_same_turn or pause.utterance_type is UtteranceType.FRAGMENT)
    turn = state.turn_prefix.concatenate(pause.turn)
    turn_start_samples = min(state.turn_start_samples, pause.speech_end_samples - len(turn.samples))
    actions.append(PrepareReply(turn, turn_start_samples, pause.speech_end_samples))
    return replace(state, prepared_turn=turn), actions


def _handle_barge_in(state: DuplexState, is_same_turn: bool) -> Transition:
    """End the reply. If the user is continuing the turn that it answers, discard it and merge the two turns."""
    if state.answered_turn and is_same_turn:
        return _end_reply(replace(state, turn_prefix=state.answered_turn), ActionType.DISCARD_REPLY)
    return _end_reply(state)


def _end_turn(state: DuplexState) -> Transition:
    idle_state = replace(
        state,
        user_state="idle",
        transcript="",
        pause=None,
        endpoint_deadline_samples=None,
        prepared_turn=None,
        turn_prefix=EMPTY_TURN,
        is_button_released=False,
    )
    if not state.prepared_turn:
        return _prepend_actions([ActionType.CLOSE_TURN], _set_paused(idle_state, False))
    next_state, actions = _release_reply(
        replace(idle_state, answered_turn=state.prepared_turn, last_endpoint_samples=state.now_samples)
    )
    actions.append(ActionType.CLOSE_TURN)
    if state.transcript:
        actions.append(events.UserTurn(_get_time_s(state), state.transcript))
    return next_state, actions


def _start_queued_input(state: DuplexState) -> Transition:
    next_input = state.queued_inputs[0]
    actions: list[Action]
    if isinstance(next_input, SpeakText):
        actions = [next_input]
    else:
        actions = [
            events.UserTurn(_get_time_s(state), next_input.text),
            PrepareReply(Turn(next_input.text), state.now_samples),
        ]
    return _prepend_actions(actions, _release_reply(replace(state, queued_inputs=state.queued_inputs[1:])))


def _reset_state(state: DuplexState) -> Transition:
    state, actions = _discard_prepared_reply(state)
    state, actions = _prepend_actions(actions, _end_reply(state))
    if state.user_state not in ("idle", "backchannel"):
        actions.append(events.UserUnfinished(_get_time_s(state), state.transcript))
    state, actions = _prepend_actions(actions, _end_backchannel(state))
    initial_state = DuplexState(state.now_samples, is_button_pressed=state.is_button_pressed)
    return initial_state, [*actions, ActionType.CLOSE_TURN, ActionType.CLEAR_HISTORY]


def _release_reply(state: DuplexState) -> Transition:
    state, actions = _end_backchannel(state)
    return replace(state, is_replying=True), [*actions, ActionType.RELEASE_REPLY]


def _discard_prepared_reply(state: DuplexState) -> Transition:
    if not state.prepared_turn:
        return state, []
    return replace(state, prepared_turn=None), [ActionType.DISCARD_REPLY]


def _end_reply(state: DuplexState, action: ActionType = ActionType.END_REPLY) -> Transition:
    if not state.is_replying:
        return state, []
    state = replace(state, is_replying=False, is_reply_ending=False, answered_turn=None)
    return _prepend_actions([action], _set_paused(state, False))


def _end_backchannel(state: DuplexState) -> Transition:
    if not state.is_backchannel_playing:
        return state, []
    return replace(state, is_backchannel_playing=False), [ActionType.END_BACKCHANNEL]


def _set_paused(state: DuplexState, is_paused: bool) -> Transition:
    if is_paused == state.is_paused:
        return state, []
    action = ActionType.PAUSE_PLAYBACK if is_paused else ActionType.RESUME_PLAYBACK
    return replace(state, is_paused=is_paused), [action]


def _add_user_events(previous_state: DuplexState, transition: Transition) -> Transition:
    """Add the events for a changed transcript and a changed user state to `transition`."""
    state, actions = transition
    if state.transcript != previous_state.transcript and state.user_state != "idle":
        actions.insert(0, events.UserTranscript(_get_time_s(state), state.transcript))
    if state.user_state != previous_state.user_state:
        silent_from = wait_s = None
        if state.prepared_turn and state.pause and state.endpoint_deadline_samples is not None:
            silent_from = samples_to_seconds(state.pause.speech_end_samples)
            wait_s = samples_to_seconds(state.endpoint_deadline_samples - state.pause.speech_end_samples)
        actions.append(events.UserStateChanged(_get_time_s(state), state.user_state, silent_from, wait_s))
    return state, actions


def _prepend_actions(actions: list[Action], transition: Transition) -> Transition:
    return transition[0], actions + transition[1]


def _get_time_s(state: DuplexState) -> float:
    return samples_to_seconds(state.now_samples)
