"""Examples for an acceptance head: tokens that the draft might propose along the target's answers."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Key
from tqdm.auto import tqdm

from mcsd_jax.core.categorical import draw
from mcsd_jax.core.sampling import Sampling, policy_logits
from mcsd_jax.draft.context import draft_distribution
from mcsd_jax.draft.head import embedding_of
from mcsd_jax.lab.corpus.states import Answers, as_float16
from mcsd_jax.lab.corpus.stored import Corpus, Split
from mcsd_jax.models.cache.groups import with_pending
from mcsd_jax.models.protocol import Model, causal, feed, placement_of
from mcsd_jax.models.scoring import hidden_states
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import replacing
from mcsd_jax.system.hosts import agreed_json, on_first_process, to_host
from mcsd_jax.verify.base import ratio


class Examples(NamedTuple):
    """Training examples for an acceptance head, each about one drafted token.

    A last axis of size 2 has a value for sampled decoding and one for greedy decoding, as the head has an output for
    each.

    Attributes:
        hidden: the draft's hidden state after it has read the token. With `judges="drawn"`, where the head predicts
            before the draft reads the token, it is the state from which the token was drawn.
        confidence: the draft's probability for the token.
        labels: the chance that the token is accepted: `min(1, p / q)` under sampling, and under greedy decoding whether
            it is the target's top token.
        embedding, sharpness: the token's embedding, and the sum of the squares of `q`. They are present only with
            `judges="drawn"`.
    """

    hidden: Float[Array, "*examples width"]
    confidence: Float[Array, "*examples 2"]
    labels: Float[Array, "*examples 2"]
    embedding: Float[Array, "*examples embedding"] | None = None
    sharpness: Float[Array, "*examples 2"] | None = None


@dataclasses.dataclass(frozen=True)
class ExampleFolder:
    """A folder of training examples, with one file for each group of answers and each split.

    The files are memory-mapped, so a training step reads only the examples that it uses.
    """

    path: Path
    groups: int

    def file(self, group: int, split: Split) -> Path:
        return self.path / f"{group:06}-{split.name.lower()}.npy"

    def counts(self, split: Split) -> np.ndarray:
        return np.array([len(self._open(group, split)) for group in range(self.groups)])

    def take(self, split: Split, counts: np.ndarray, numbers: np.ndarray) -> Examples:
        """Returns the examples of a split that have these `numbers`.

        Examples are numbered consecutively across the split's files, and `counts` says how many each file has.
        """
        starts = np.cumsum(counts) - counts
        groups = np.searchsorted(starts, numbers, side="right") - 1
        rows = np.concatenate(
            [self._open(b, split)[numbers[groups == b] - starts[b]] for b in np.unique(groups)]
        )
        return Examples(*(np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()))  # type: ignore[arg-type]

    def sample(self, split: Split, max_count: int = 50_000) -> Examples:
        """Returns all the examples of a split, or `max_count` evenly spaced ones if there are more."""
        counts = self.counts(split)
        if not counts.sum():
            raise InputError(
                f"the {split.name.lower()} prompts gave no examples; use more prompts, or longer answers"
            )
        return self.take(
            split,
            counts,
            np.linspace(0, counts.sum() - 1, min(max_count, counts.sum())).round().astype(int),
        )

    def _open(self, group: int, split: Split) -> np.ndarray:
        try:
            return np.load(self.file(group, split), mmap_mode="r")
        except (ValueError, EOFError):
            raise InputError(
                f"{self.file(group, split)} is damaged; delete it, and it is made again"
            ) from None


def build_examples(
    corpus: Corpus,
    draft: Model,
    folder: Path,
    *,
    sampling: Sampling,
    draws: int,
    mixing_ratio: float | None,
    judges_drawn: bool = False,
    seed: int,
    progress: bool,
) -> ExampleFolder:
    """Lets the draft sample `draws` tokens at each position of each answer, and stores them in `folder` as labelled
    examples.

    Groups that an earlier run has stored are skipped.
    """
    groups = corpus.groups()
    settings = sampling.for_batch(1)
    examples = ExampleFolder(folder, len(groups))
    label = functools.partial(
        _label, draws=draws, mixing_ratio=mixing_ratio, judges_drawn=judges_drawn
    )

    def records_of(index: int) -> np.ndarray:
        key = jax.random.fold_in(jax.random.key(seed), index)
        found, used = to_host(label(corpus.target, draft, corpus.answers([index]), settings, key))
        arrays = {name: array[used] for name, array in found._asdict().items() if array is not None}
        columns = [(name, array.dtype, array.shape[-1:]) for name, array in arrays.items()]
        return np.rec.fromarrays(list(arrays.values()), columns).view(np.ndarray)

    missing = [
        group
        for group in range(len(groups))
        if not all(examples.file(group, s).exists() for s in Split)
    ]
    for group in tqdm(agreed_json(missing), "drafting", unit="group", disable=not progress):
        rows = [(Split.of(index), records_of(index)) for index in groups[group]]
        for split in Split:
            kept = np.concatenate([records if of is split else records[:0] for of, records in rows])
            on_first_process(_write, examples.file(group, split), kept)
    return examples


@functools.partial(jax.jit, static_argnames=("draws", "mixing_ratio", "judges_drawn"))
def _label(
    target: Model,
    draft: Model,
    answer: Answers,
    sampling: Sampling,
    key: Key[Array, ""],
    *,
    draws: int,
    mixing_ratio: float | None,
    judges_drawn: bool,
) -> tuple[Examples, Bool[Array, "1 draws new"]]:
    """Drafts tokens along one answer, and labels each with its chance of acceptance.

    Returns the examples, and a mask that is false for those to drop, such as padding.
    """

    def run(
        target: Model, draft: Model, answer: Answers, sampling: Sampling, key: Array
    ) -> tuple[Examples, Array]:
        positions, _ = causal(*answer.sequences.shape)
        hidden, entries, _ = feed(draft, answer.sequences, positions, None, None)
        parents = answer.before_each_token(hidden)
        draft_logits = draft.logits(parents)
        target_logits = answer.logits(target)
        greedy = dataclasses.replace(sampling, temperature=jnp.zeros(1))
        q, plain_q = (
            draft_distribution(draft_logits, s, answer.prefixes, target.vocab_size)[0]
            for s in (sampling, greedy)
        )
        p = jax.nn.softmax(policy_logits(target_logits, sampling, answer.prefixes))[0]
        best = policy_logits(target_logits, greedy, answer.prefixes)[0].argmax(-1)

        draw_key, mix_key = jax.random.split(key)
        places = jnp.arange(len(q))
        tokens = jax.vmap(lambda numbers: jax.vmap(draw)(q, numbers))(
            jax.random.uniform(draw_key, (draws, len(q), 2))
        )
        at = answer.starts + places
        used = jnp.broadcast_to(
            answer.mask[0] & (at < draft.context_length) & (q.sum(-1) > 0), tokens.shape
        )
        if judges_drawn:
            states = jnp.repeat(parents, draws, axis=0)
        elif mixing_ratio is None:
            # Each drafted token attends only to the answer before its position, like a leaf of a tree. One call of
            # the draft thus gives the hidden state that each token would have in decoding.
            leaves = jnp.tile(at, draws)[None]
            cache = draft.init_cache(1, 1)
            cache = with_pending(cache, entries, positions, positions[:, None] < leaves[..., None])
            alone = jnp.eye(leaves.size, dtype=bool)[None]
            states = feed(draft, tokens.reshape(1, -1), leaves, alone, cache).hidden
        else:
            # This is SpecDec++'s method. Drafted tokens replace most of the answer's, and the draft reads that
            # mixed text.
            used &= jax.random.uniform(mix_key, tokens.shape) >= mixing_ratio
            text = jnp.tile(answer.sequences, (draws, 1))
            mixed = text.at[:, at].set(jnp.where(used, tokens, text[:, at]), mode="drop")
            states = hidden_states(draft, mixed)[:, at]
        confidence = q[places, tokens]
        found = Examples(
            hidden=as_float16(states.reshape(*tokens.shape, -1)),
            confidence=jnp.stack([confidence, plain_q[places, tokens]], axis=-1),
            labels=jnp.stack(
                [jnp.minimum(ratio(p[places, tokens], confidence), 1.0), tokens == best], axis=-1
            ),
        )
        if judges_drawn:
            sharpness = jnp.stack([jnp.square(each).sum(-1) for each in (q, plain_q)], axis=-1)
            embedding = as_float16(embedding_of(draft, tokens))
            found = found._replace(
                embedding=embedding, sharpness=jnp.broadcast_to(sharpness, found.labels.shape)
            )
        return jax.tree.map(lambda array: array[None], (found, used))

    return placement_of(target).run(run, target, draft, answer, sampling, key, batch=1)


def _write(path: Path, records: np.ndarray) -> None:
    with replacing(path) as file:
        np.save(file, records)
