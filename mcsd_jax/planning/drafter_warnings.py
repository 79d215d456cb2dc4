"""Warnings about a loaded drafter. One that is miswired still gives exact output, so nothing else would tell."""

import warnings

from mcsd_jax.decode.result import Stats
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.planning.agreement import recorded_acceptance

_LEAST_ACCEPTED = 0.15  # This counts accepted tokens for each round. A working drafter has over 1.
_LEAST_ROUNDS = 32


class DrafterWarnings:
    """Gives each warning about a drafter at most once."""

    def __init__(self, draft: Drafter | None) -> None:
        network = draft and draft.state_owner
        self._network = network if isinstance(network, Network) else None
        self._is_ours = recorded_acceptance(draft) is not None
        self._rounds = 0
        self._accepted = 0
        self._said: set[str] = set()

    def with_thinking_on(self) -> None:
        # A drafter from the target's own makers has seen both modes.
        if not self._is_ours and self._network is not None and self._network.layers:
            self._warn(
                "thinking",
                "may have been trained with thinking off, as many are, and then gains far less with it on; if so, "
                "pass chat_template_kwargs={'enable_thinking': False}",
            )

    def after_measuring(self, acceptance: float) -> None:
        if acceptance < _LEAST_ACCEPTED:
            self._seldom(f"{acceptance:.0%} of its first candidates in a short trial")

    def after_answering(self, stats: Stats) -> None:
        if stats.draft_calls:
            self._rounds = self._rounds + int(stats.rounds)
            self._accepted = self._accepted + int(stats.accepted)
        if self._rounds >= _LEAST_ROUNDS and self._accepted < _LEAST_ACCEPTED * self._rounds:
            self._seldom(f"{self._accepted} tokens in {self._rounds} rounds")

    def _seldom(self, figure: str) -> None:
        self._warn(
            "seldom",
            f"is hardly ever accepted ({figure}). The output is exact, but no faster. Likely causes: it was trained "
            "for another model or fine-tune; or for another language, kind of text, chat template or thinking mode; "
            f"or it reads other layers than {list(self._network.layers) if self._network else ''} (--draft-layers); "
            "or its trainer ignored rope_theta (--draft-rope-theta 10000)",
        )

    def _warn(self, subject: str, text: str) -> None:
        if self._network is not None and subject not in self._said:
            self._said.add(subject)
            warnings.warn(f"the drafter {self._network.source.name} {text}", stacklevel=2)
