"""The reasons for which a gradient is not applied, or is applied wrongly."""

from __future__ import annotations

from typing import NamedTuple


class Reason(NamedTuple):
    kind: str
    detail: str
    hint: str


REASONS = {
    "never_steps": Reason(
        "not_updated",
        "The optimizer never steps: the weights are the same after {steps}.",
        "call the optimizer's update after this gradient call.",
    ),
    "no_gradient_call": Reason(
        "not_updated",
        "The optimizer steps, but no gradient call comes before it, so it has nothing to apply.",
        "compute the loss's gradient before this line. Check that the call has its parentheses.",
    ),
    "cleared": Reason(
        "not_updated",
        "This line clears the gradient after it is computed and before the optimizer uses it.",
        "clear the gradients before the gradient call, or after the update.",
    ),
    "emptied": Reason(
        "not_updated",
        "A gradient is computed, but none is left when the optimizer steps.",
        "compute the gradient just before this line, and clear it only afterwards.",
    ),
    "no_rate": Reason(
        "not_updated",
        "The learning rate is 0 in every update that was inspected.",
        "check the learning rate and its schedule, for an integer division for example.",
    ),
    "dropped": Reason(
        "not_updated",
        "The new weights are computed, and then dropped: the next step starts from the old ones.",
        "keep the result of the update. A compiled step must return it, or declare it as its update.",
    ),
    "left_uncalled": Reason(
        "not_updated",
        "The function that updates the weights is never called, while the same loss keeps coming back.",
        "call this function in the training loop.",
    ),
    "unchanged": Reason(
        "not_updated",
        "After {count:,} updates every weight is what it was, so their result is dropped or is zero.",
        "pass the updated weights on to the next step, and check that the learning rate is not 0.",
    ),
    "steps_once": Reason(
        "not_updated",
        "The optimizer steps once in {steps:,} gradient calls, and all gradients but one are thrown away.",
        "move the update into the loop.",
    ),
    "undone": Reason(
        "not_updated",
        "The weights are put back after each of {count:,} updates: every step starts from the same ones.",
        "look for a line in the loop that loads or initialises the weights, and move it before the loop.",
    ),
    "wasted": Reason(
        "wrong_update",
        "Each update gets the gradient of one batch, and those between are thrown away unused: there are "
        "{count:,} updates for {steps:,} gradient calls.",
        "update after each gradient call. To accumulate, add the gradients up, and clear them only after an "
        "update.",
    ),
    "rounded": Reason(
        "not_updated",
        "The updates are lost to rounding in {dtype}: after {count:,} of them, {share:.0%} of these values "
        "have changed.",
        "keep the weights in float32 and compute in mixed precision, or raise the learning rate.",
    ),
    "swapped": Reason(
        "wrong_update",
        "The gradients are paired with the wrong variables: {name} is handed that of {source}.",
        "give the gradient call and the update the same list of variables.",
    ),
    "clipped_scaled": Reason(
        "wrong_update",
        "The gradient is clipped while it still holds the loss scale, "
        "so its true norm is cut to {amount:.1e}.",
        "unscale the gradients before this line.",
    ),
    "clipped_repeats": Reason(
        "wrong_update",
        "A sparse gradient is clipped before its repeated rows are summed, so the result "
        "has {amount:.2f} times the norm that it should have.",
        "call gradbridge.coalesce(grads) first, or use gradbridge.clip_by_global_norm.",
    ),
    "unreduced": Reason(
        "wrong_update",
        "This forward pass goes round the distributed wrapper, so the gradients are not averaged, and the "
        "ranks' weights have drifted apart.",
        "call the wrapper itself, not the module inside it.",
    ),
    "made_in_forward": Reason(
        "not_in_optimizer",
        "They are made anew in each forward pass, with new random values, so they can never learn.",
        "make the layer once, when the model is built.",
    ),
    "copied_from_parameter": Reason(
        "not_in_optimizer",
        "The model keeps a converted copy of the parameter, so nothing owns the parameter itself.",
        "convert or reshape the values first, and wrap them as a parameter last.",
    ),
    "kept_in_plain_container": Reason(
        "not_in_optimizer",
        "They are in a plain list or dict, where the model does not find its parameters.",
        "keep the layers in the framework's own container of modules.",
    ),
    "made_after_optimizer": Reason(
        "not_in_optimizer",
        "They came into the model after the optimizer was made, so it does not know them.",
        "make the optimizer after this line.",
    ),
    "left_out": Reason(
        "not_in_optimizer",
        "The loss depends on them, but this step does not ask for their gradient.",
        "add them to the step's variables, or freeze them. A compiled step keeps the variables that it was "
        "built with, so compile it again after unfreezing.",
    ),
    "copied": Reason(
        "not_in_optimizer",
        "This optimizer holds another copy of them, which the loss does not use.",
        "make the optimizer from the model that is trained, after any copying or loading.",
    ),
    "replaced": Reason(
        "not_in_optimizer",
        "They replaced others after the optimizer was made, and it still holds the old ones.",
        "make the optimizer after this line.",
    ),
}
