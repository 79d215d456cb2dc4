"""Warnings that a loaded drafter is seldom accepted. The output stays exact, so nothing else would tell the user."""

import warnings

from mcsd_jax.decode.result import Stats
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.planning.agreement import recorded_acceptance

# A drafter gets a warning if its accepted tokens per round, or its measured acceptance, fall below this. A working
# drafter has over 1 token accepted per round.
_MIN_ACCEPTED = 0.15
_MIN_ROUNDS = 32


class DrafterWarnings:
    """Gives each warning about a drafter at most once."""

    def __init__(self, draft: Drafter | None) -> None:
        network = draft and draft.state_owner
        self._network = network if isinstance(network, Network) else None
        self._is_from_train_drafter = recorded_acceptance(draft) is not None
        self._rounds = 0
        self._accepted = 0
        self._warned_about: set[str] = set()

    def with_thinking_on(self) -> None:
        # An MTP head or an assistant model (the drafters that read none of the target's inner layers) needs no warning.
        # The target's own makers trained it, with thinking both on and off.
        if not self._is_from_train_drafter and self._network is not None and self._network.layers:
            self._warn(
                "thinking",
                "may have been trained with thinking off, as many are, and then gains far less with it on; if so, "
                "pass chat_template_kwargs={'enable_thinking': False}",
            )

    def after_measuring(self, acceptance: float) -> None:
        if acceptance < _MIN_ACCEPTED:
            self._warn_seldom_accepted(f"{acceptance:.0%} of its first candidates in a short trial")

    def after_answering(self, stats: Stats) -> None:
        if stats.draft_calls:
            self._rounds = self._rounds + int(stats.rounds)
            self._accepted = self._accepted + int(stats.accepted)
        if self._rounds >= _MIN_ROUNDS and self._accepted < _MIN_ACCEPTED * self._rounds:
            self._warn_seldom_accepted(f"{self._accepted} tokens in {self._rounds} rounds")

    def _warn_seldom_accepted(self, figure: str) -> None:
        self._warn(
            "seldom",
            f"is hardly ever accepted ({figure}). The output is exact, but no faster. Likely causes: it was trained "
            "for another model or fine-tune; or for another language, kind of text, chat template or thinking mode; "
            f"or it reads other layers than {list(self._network.layers) if self._network else ''} (--draft-layers); "
            "or its trainer ignored rope_theta (--draft-rope-theta 10000)",
        )

    def _warn(self, subject: str, text: str) -> None:
        if self._network is not None and subject not in self._warned_about:
            self._warned_about.add(subject)
            warnings.warn(f"the drafter {self._network.source.name} {text}", stacklevel=2)
