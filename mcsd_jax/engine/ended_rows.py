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
    """A finished answer whose KV caches are not yet in the prefix cache.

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
    """Holds finished answers on their way to the prefix cache, until any rounds still running on them are read.

    Only the host sees a stop string or a cancellation, so those rounds may add tokens to such a row's caches. The
    answer leaves those tokens out, but the text in the prefix cache must include every token that its caches hold.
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
        """Queues a finished answer for the prefix cache. `sharing` says who may reuse its prompt and answer."""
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
        # JAX reports a failed copy only when its result is used. Waiting here keeps that error from a later request.
        self._admission.keep(text, jax.block_until_ready(ended.caches), sharing)
