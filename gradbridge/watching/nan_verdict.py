"""What a report says of NaN and Inf. They are an error if they spoil the weights, go on, or end the run."""

from __future__ import annotations

from collections.abc import Callable

from gradbridge.analysis.assessment import Assessment
from gradbridge.analysis.fault import Conclusion, Fault
from gradbridge.watching.episode import Episode
from gradbridge.watching.nonfinite import BY_UPDATE, FROM_THE_START, Episodes
from gradbridge.wording.names import counted

Tracing = Callable[[int], "str | None"]
"""Gives the hint on how to place a fault in this step, if there is a way."""

_UNPLACED = "The place where it was born was not observed."
_TAKEN_OUT = "This happens in each step. The script takes those values out, and the weights learn."
_HARDLY_JUDGED = "In steps with NaN or Inf, whether the gradient is usable and is applied was not checked."
_OWN_SCALER = "The script seems to scale its loss itself, so losses and norms are shown with that scale."
_STILL_SKIPPING = "The loss scaler was skipping steps when the watch ended."


def add_nan_verdict(episodes: Episodes, result: Assessment, ended: bool, tracing: Tracing) -> None:
    """`ended` says that no step will follow."""
    episode = episodes.current
    if episode and episode.may_be_false:
        episode = None
    if episodes.has_own_scaler:
        result.caveats = [*result.caveats, _OWN_SCALER]
    # A script that has skipped such steps before, or tests for them, has skipped this one too.
    is_guarded = episode is not None and episode.is_guarded and not episode.is_scaled
    skipped = episodes.first_skipped or (episode if is_guarded else None)
    if episode and episode.is_harmless:
        _note(episode, _fault_of(episode, tracing)._replace(aside=_TAKEN_OUT), result)
        result.caveats = [*result.caveats, _HARDLY_JUDGED]
    elif episode and (episode.stands or (ended and not episode.is_scaled and not skipped)):
        _state(episode, _fault_of(episode, tracing), result)
    elif ended and skipped and not episodes.abandoned:
        steps = counted(episodes.skipped_steps + (episode.length if episode else 0), "step")
        end = (
            "the weights were replaced"
            if skipped.has_spoiled_weights
            else "the run went on with finite weights"
        )
        _note(
            skipped,
            _fault_of(skipped, tracing)._replace(aside=f"This happened in {steps}, and {end}."),
            result,
        )
    elif ended and episode and episode.is_scaled:
        result.caveats = [*result.caveats, _STILL_SKIPPING]
    if ended and (lost := episodes.abandoned):
        aside = f"These weights were never restored, and step {lost.last + 1:,} began with others."
        _state(lost, _fault_of(lost, tracing)._replace(aside=aside), result)


def _fault_of(episode: Episode, tracing: Tracing) -> Fault:
    fault = episode.fault or Fault("forward")
    if fault.location is None and fault.detail not in (BY_UPDATE, FROM_THE_START):
        fault = fault._replace(detail=_UNPLACED, hint=tracing(episode.first), op=None)
    return fault._replace(step=episode.first if episode.is_dated and not episode.born_by else None)


def _note(episode: Episode, fault: Fault, result: Assessment) -> None:
    if names := list(episode.born_in):
        result.conclusions.append(Conclusion(fault._replace(benign=True), names, "note"))
    else:
        result.loss_fault = fault._replace(benign=True)


def _state(episode: Episode, fault: Fault, result: Assessment) -> None:
    """One finding for the parameters in whose gradient it was born, or else for the loss."""
    reached = episode.spread_to | episode.born_in
    if not episode.is_confirmed:  # A pulse speaks for all that learn.
        reached = {name: j._replace(gradient=None) for name, j in result.judgements.items() if not j.fault}
    for name, judgement in reached.items():
        result.judgements[name] = judgement._replace(fault=fault)
    result.unlisted = {*result.unlisted, *(reached.keys() - (episode.born_in or reached).keys())}
    result.losses = episode.losses or result.losses
    if not reached:
        result.loss_fault = fault
        result.losses = episode.losses
    if episode.born_by or not episode.is_dated:
        steps = f"steps {episode.first} to {episode.born_by}" if episode.born_by else f"step {episode.first}"
        result.caveats = [*result.caveats, f"NaN or Inf was first seen in {steps}."]
