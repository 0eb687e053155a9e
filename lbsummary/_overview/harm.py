"""Whether a NaN or Inf in the gradients does harm. The vital signs, the full records and `find_nan` all ask here."""

_MOST_SKIPPED = 20  # By then a scaler that began at 65,536 is scaling down, so the overflow is not its doing.


def does_harm(is_scaled: bool, bad_steps: int) -> bool:
    """A gradient scaler overflows as a matter of course, and skips those steps. `bad_steps` have come in a row."""
    return not is_scaled or bad_steps >= _MOST_SKIPPED
