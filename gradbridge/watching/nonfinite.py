"""NaN and Inf over a run: when and where they began, and when they ended.

An episode is a row of steps that are not finite. It ends with a finite step of the same parameters, and was
then a batch that the script or a loss scaler skipped, or undid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping

from gradbridge.analysis.assessment import Assessment, Judgement
from gradbridge.analysis.fault import Fault, sourced
from gradbridge.evidence.events import Pulse
from gradbridge.evidence.location import Location
from gradbridge.evidence.vocabulary import TOTAL
from gradbridge.watching.episode import COLLAPSED_SCALE, STREAK, Episode

# A compiled step may return a NaN that is no loss and no weight. Its pulse is then of no use.
MAX_FALSE_PULSES = 3
# Where models take turns, one that has had a NaN is given so many steps to come back.
MAX_TURNS_OF_OTHERS = 10

BY_UPDATE = "The gradients were finite, and the update left NaN or Inf in the weights."
_UPDATE_HINT = (
    "check the optimizer's settings and whatever else writes the weights. In float16, an epsilon "
    "below 1e-7 is 0: keep the weights in float32."
)
_WRITTEN = Fault("forward", detail=BY_UPDATE, hint=_UPDATE_HINT)
FROM_THE_START = "The weights hold NaN or Inf before the first update."


class Episodes:
    def __init__(self) -> None:
        self.current: Episode | None = None
        self.unfelt: set[str] = set()
        """The parameters in which no pulse would show a NaN."""
        self._false_pulses = 0
        self.first_skipped: Episode | None = None
        self._unanswered: Episode | None = None
        """The forward passes since the last step that had it and got no gradient call, each as one step."""
        self.abandoned: Episode | None = None
        """One whose spoiled weights were trained on, and then left for those of another model."""
        self._in_doubt: Episode | None = None
        """One that may have been, unless the next look shows a checkpoint."""
        self.is_look_due = False
        """The weights have not been seen since they seemed finite again."""
        self.has_own_scaler = self._was_finite = False
        self._unapplied: Episode | None = None
        """One that has ended, but whose gradient may still wait for the update in a sum of several."""
        self.skipped_steps = 0
        self._last_finite = 0
        self._last_turns: dict[str, int] = {}
        """By parameter, the last finite step in which it took part."""
        self._last_sound = -1
        """The last step that was observed, and not only felt, to be finite."""

    @property
    def trusts_pulses(self) -> bool:
        return self._false_pulses < MAX_FALSE_PULSES

    @property
    def is_beyond_repair(self) -> bool:
        return self.current is not None and (self.current.has_spoiled_weights or self.current.has_collapsed)

    @property
    def is_backing_off(self) -> bool:
        return self.current is not None and self.current.is_scaled and not self.current.stands

    @property
    def may_be_discarded(self) -> bool:
        """Whether the latest step has spoiled new weights, and the script has kept the old ones before."""
        episode, earlier = self.current, self.first_skipped
        has_discarded = earlier is not None and earlier.is_felt_in_weights and not earlier.has_spoiled_weights
        return has_discarded and episode is not None and episode.length == 1

    @property
    def is_undecided(self) -> bool:
        episode = self.current
        if episode is None or episode.has_spoiled_weights:
            return self.is_look_due
        return not (episode.stands and episode.is_confirmed)

    @property
    def wants_a_trace(self) -> bool:
        """Whether the NaN is born anew in each step, so that tracing the next one would place it."""
        episode = self.current
        if episode is None or episode.is_settled or episode.has_spoiled_weights:
            return False
        return episode.stands if episode.is_scaled else episode.length > 1

    def wants_a_flow(self, traced: bool) -> bool:
        episode = self.current
        return episode is None or (
            not episode.is_settled and (traced or episode.stands or not episode.is_scaled)
        )

    def pulse(self, step: int, pulse: Pulse, of_gradients: bool) -> None:
        """`of_gradients` is false for a compiled step, whose pulse stays finite when it skips an update."""
        numbers = pulse.norms or pulse.imprints or {}
        if not pulse.finite and self.trusts_pulses:
            self._unanswered = None
            episode = self._extend(step, pulse.scale, False)
            episode.names.update(name for name, number in numbers.items() if not math.isfinite(number))
            episode.is_felt_in_weights |= bool(episode.names) and not pulse.norms
            self._record_loss(episode, pulse.loss)
        elif pulse.finite and (of_gradients or self.current is None or not self.current.is_confirmed):
            self._end(step, numbers)
        elif pulse.finite and not self._was_finite and self.is_beyond_repair:
            self.is_look_due = True
        self._was_finite = pulse.finite

    def skip(self, step: int, look: Callable[[], Assessment]) -> None:
        """A forward pass before this step had it, and the script has gone on."""
        if self._unanswered:
            self._unanswered.last += 1
        elif self.current is None:
            found = Assessment({}) if self.first_skipped else look()
            self._unanswered = Episode(step, True, step, fault=found.loss_fault)

    def observe(
        self, step: int, found: Assessment, spoiled: Collection[str], scale: float | None, scaled: bool
    ) -> None:
        """`spoiled` are the weights that were finite and no longer are."""
        sick = {name: j for name, j in found.judgements.items() if j.status == "nonfinite"}
        if not (sick or found.loss_fault or spoiled):
            if found.structural:
                return
            if self.current is not None and self.current.first == step:
                self.current.began_with_finite_gradients = True
            else:
                self._end(step, [name for name, j in found.judgements.items() if j.gradient])
            self._last_sound = step
            return
        faults = [j.fault for j in sick.values() if j.fault] + (
            [found.loss_fault] if found.loss_fault else []
        )
        fault = next((fault for fault in faults if fault.location and not fault.inherited), None)
        fault = fault or next((fault for fault in faults if fault.location), faults[0] if faults else None)
        is_read = bool(fault and fault.inherited == "parameter")
        episode = self._extend(step, scale, scaled)
        episode.is_confirmed = True
        if step == episode.first:
            episode.born_by = None
        self._record_loss(episode, found.losses.get(TOTAL))
        episode.is_hopeless |= any(map(math.isnan, found.losses.values()))
        episode.losses = episode.losses or found.losses
        if spoiled or is_read:
            sick |= {name: found.judgements[name] for name in spoiled if name in found.judgements}
            self._spoil(episode, step, sick, spoiled, faults_seen=bool(faults))
        elif fault and not episode.is_settled:
            self._place(episode, step, fault, sick)
        episode.spread_to |= sick
        episode.names.update(sick)

    def survive_an_update(self, names: Collection[str], since: int) -> None:
        """These weights have changed after that step."""
        earlier = self._unapplied
        if earlier and earlier.first <= since and (not earlier.names or not earlier.names.isdisjoint(names)):
            self._unapplied = None

    def see_weights(self, resumed: Mapping[str, bool] | None) -> None:
        """Whether a checkpoint gave each of those that are finite again. None if weights are not shown."""
        is_restored = resumed is None or 2 * sum(resumed.values()) >= len(resumed) > 0
        if self._in_doubt and not is_restored:
            self.abandoned = self.abandoned or self._in_doubt
        self._in_doubt = None
        self.is_look_due = False

    def blame_update(self, location: Location | None, ended: bool) -> None:
        """Give the line of the update to a NaN that an update wrote."""
        episode = self.current
        # No later step has read those weights, and the script has let go of them.
        is_last = ended and episode is not None and episode.is_felt_in_weights and not episode.is_unfelt
        if episode and is_last and episode.began_with_finite_gradients:
            episode.fault = episode.fault or _WRITTEN
        if episode and episode.fault and episode.fault.detail == BY_UPDATE and not episode.fault.location:
            episode.fault = episode.fault._replace(location=sourced(location))

    def _extend(self, step: int, scale: float | None, scaled: bool) -> Episode:
        episode = self.current = self.current or Episode(step, self._last_finite >= step - 1)
        episode.last = max(episode.last, step, self._unanswered.last + 1 if self._unanswered else 0)
        episode.is_scaled |= scaled or scale is not None
        episode.is_hopeless |= scale is not None and scale < 1
        episode.has_collapsed |= scale is not None and scale < COLLAPSED_SCALE and episode.stands
        return episode

    def _record_loss(self, episode: Episode, loss: float | None) -> None:
        if loss is not None and math.isfinite(loss) and not episode.has_spoiled_weights:
            was_scaled = episode.is_scaled
            episode.record_loss(loss)
            self.has_own_scaler |= episode.is_scaled and not was_scaled
            episode.is_scaled |= self.has_own_scaler

    def _end(self, step: int, names: Collection[str]) -> None:
        """`names` are the parameters of this finite step, if they are known."""
        episode, self._last_finite = self.current, max(step, self._last_finite)
        self._last_turns |= dict.fromkeys(names, step)
        if unanswered := self._unanswered:
            self._unanswered, self.first_skipped = None, self.first_skipped or unanswered
            self.skipped_steps += unanswered.length
        if episode is None or step < episode.last or episode.has_collapsed:
            return
        is_of_others = names and episode.names and episode.names.isdisjoint(names)
        if is_of_others and step <= episode.last + MAX_TURNS_OF_OTHERS:
            episode.turns_of_others.update(() if episode.stands else [step])
            return
        self.current = None
        if episode.began_with_finite_gradients and not episode.is_confirmed:
            self._false_pulses += 1
        elif not episode.is_scaled:
            self.first_skipped, self._unapplied = self.first_skipped or episode, self._unapplied or episode
            self.skipped_steps += episode.length
            # A search over learning rates goes too far on purpose.
            is_unnoticed = (
                episode.has_spoiled_weights and episode.length >= STREAK and not episode.has_exploded
            )
            if is_unnoticed:
                self._in_doubt, self.is_look_due = episode, True

    def _spoil(
        self, episode: Episode, step: int, names: Collection[str], spoiled: Collection[str], faults_seen: bool
    ) -> None:
        was_spoiled, episode.has_spoiled_weights, episode.is_settled = episode.has_spoiled_weights, True, True
        if was_spoiled or episode.fault is not None:
            return
        if step == 1:
            episode.fault = Fault("forward", detail=FROM_THE_START, hint="check how they are made or loaded.")
        elif not self.unfelt.isdisjoint(spoiled):
            episode.first, episode.is_dated, episode.is_unfelt = min(episode.first, step - 1), False, True
        elif earlier := self._unapplied:
            episode.first, episode.is_dated, episode.born_by = (
                earlier.first,
                earlier.is_dated,
                earlier.born_by,
            )
            episode.fault, episode.born_in, episode.losses = earlier.fault, earlier.born_in, earlier.losses
        elif episode.born_by or episode.is_unfelt:
            return  # Any later step of that loop may have had NaN in its gradients.
        elif episode.began_with_finite_gradients or (episode.first == step and episode.is_dated):
            episode.fault = _WRITTEN
            if episode.first == step:
                # A weight that the loss does not feel may have been spoiled at any time since the last look.
                episode.is_dated = faults_seen or self._last_sound == step - 1
                last_turn = max((self._last_turns.get(name, step) for name in names), default=step)
                episode.first = min(last_turn, step - 1)

    def _place(self, episode: Episode, step: int, fault: Fault, sick: dict[str, Judgement]) -> None:
        # After the first step, a NaN in an input may be the run's own, carried over in some state.
        is_origin = fault.location is not None and (step == episode.first or not fault.inherited)
        if is_origin or episode.fault is None:
            episode.fault = fault if is_origin else Fault(fault.kind)
            episode.born_in = sick
            # The first overflows of a loss scaler happen on lines that are not at fault.
            episode.is_settled = is_origin and (episode.stands or not episode.is_scaled)
