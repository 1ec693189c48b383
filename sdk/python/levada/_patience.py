"""How long to poll for the agent before sleeping. Waking takes longer than a short call."""

from __future__ import annotations

_USUAL_SECONDS = 0.0002
# For waits that are just too long for that, as they are when each run waits for a commit.
_LONG_SECONDS = 0.0007
# To be off the core this long after yielding means that something is computing there. A sleeper
# would be woken ahead of that, so polling pauses.
_CROWDED_SECONDS = 0.001
_PAUSE_SECONDS = 0.1


class Patience:
    def __init__(self) -> None:
        self.window = 0.0
        self.paused_until = 0.0
        self.was_quick = False
        """Whether polling did bridge the latest wait, or could have."""

    def note_spin(self, overrun: float, now: float) -> None:
        if overrun > _CROWDED_SECONDS:
            self.paused_until = now + _PAUSE_SECONDS

    def note_wait(self, seconds: float) -> None:
        if seconds < _USUAL_SECONDS:
            self.window = max(self.window, _USUAL_SECONDS)
        elif seconds < _LONG_SECONDS:
            self.window = _LONG_SECONDS
        else:
            # The run that ends a lull is likely to be as quick as the one before it.
            self.window = _USUAL_SECONDS if self.was_quick else 0.0
        self.was_quick = seconds < _LONG_SECONDS
