"""Moves the KV caches of finished answers into the prefix cache, without making the device wait."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from mcsd_jax.decode.result import FinishReason
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.generation import Generation
from mcsd_jax.engine.rounds import LaunchedRounds
from mcsd_jax.engine.sharing import Sharing, SharingRules, shared_length
from mcsd_jax.models.prefill import Caches


@dataclasses.dataclass
class _Ended:
    """An answer whose caches are still to be kept.

    Attributes:
        launched: the rounds that were already launched for its `slot` when the host saw it end, if any were.
        copy: copies its caches out of the batch. It is None once `caches` has them.
    """

    generation: Generation
    sharing: Sharing
    slot: int
    launched: LaunchedRounds | None
    copy: Callable[[], Caches] | None
    caches: Caches | None = None


class EndedRows:
    """Holds ended answers until the rounds that were launched for them have been fetched.

    Only the host sees a stop string or a cancellation, so those rounds may add tokens to such a row's caches. The
    answer leaves those tokens out, but the text that is kept has to name all that the caches hold.
    """

    def __init__(self, admission: Admission, rules: SharingRules) -> None:
        self._admission = admission
        self._rules = rules
        self._ended: list[_Ended] = []

    def add(
        self,
        generation: Generation,
        sharing: Sharing,
        slot: int,
        launched: LaunchedRounds | None,
        copy: Callable[[], Caches],
    ) -> None:
        """Takes a finished answer. `sharing` says who may reuse its prompt and answer together."""
        self._ended.append(_Ended(generation, sharing, slot, launched, copy))

    def could_serve(self, tokens: list[int], sharing: Sharing) -> bool:
        """Returns whether a prompt could reuse some of a finished answer that is not yet in the prefix cache."""
        for ended in self._ended:
            shared = shared_length(np.array(tokens), np.array(ended.generation.text))
            if sharing.usable(ended.sharing, shared) > len(ended.generation.task.tokens):
                return True
        return False

    def copy_all(self) -> bool:
        """Starts copying the rows' caches out of the batch, and returns whether there were any to copy.

        This must happen before their slots are given to other requests.
        """
        uncopied = [ended for ended in self._ended if ended.copy is not None]
        for ended in uncopied:
            copy = ended.copy
            ended.copy = None
            with self._admission.keeping():
                ended.caches = copy and copy()
        return bool(uncopied)

    def keep_all(self) -> None:
        """Waits for the copies, and offers each text to the prefix cache."""
        self.copy_all()
        while self._ended:
            with self._admission.keeping():
                self._keep(self._ended.pop(0))

    def _keep(self, ended: _Ended) -> None:
        if ended.caches is None:
            return
        text = ended.generation.text
        sharing = ended.sharing
        if ended.launched is not None:
            new = ended.launched.fetch()
            if new.finish_reason[ended.slot] == FinishReason.NONFINITE:
                return
            if count := new.lengths[ended.slot]:
                text += new.tokens[ended.slot, :count].tolist()
                sharing = self._rules.with_answer(sharing, text, len(ended.generation.task.tokens))
        # Without waiting, a copy that fails on the device would fail the next request that uses it.
        self._admission.keep(text, jax.block_until_ready(ended.caches), sharing)
