"""Fine-tuning a draft on the target's own answers (DistillSpec, Zhou et al., arXiv 2310.08461)."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.lab.corpus.acceptance import Distribution, Rates, acceptance_at_k, summed_acceptance
from mcsd_jax.lab.corpus.answering import training_corpus
from mcsd_jax.lab.corpus.intervals import ratio_of_totals
from mcsd_jax.lab.corpus.states import Answers
from mcsd_jax.lab.corpus.stored import Corpus, Split
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.folders import checked_work_folder
from mcsd_jax.loading import store
from mcsd_jax.loading.save import check_keeps_inputs, save_model
from mcsd_jax.models.params import whole_weights
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.models.scoring import hidden_states, map_positions
from mcsd_jax.models.shrink import keep_layers
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.system.hosts import to_host

_CANDIDATES = 4  # The report gives acceptance with one candidate, and with this many.

Logprobs = Float[Array, "*positions vocab"]


def _forward_kl(log_p: Logprobs, log_q: Logprobs) -> Float[Array, "*positions"]:
    terms = jnp.where(log_p > -jnp.inf, jnp.exp(log_p) * (log_p - log_q), 0)
    return terms.sum(-1)


def _total_variation(log_p: Logprobs, log_q: Logprobs) -> Float[Array, "*positions"]:
    return jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)).sum(-1) / 2


DIVERGENCES = {"kl": _forward_kl, "tv": _total_variation}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillRecipe:
    """The settings of `distill`.

    Attributes:
        loss: `"kl"`, the forward KL divergence, or `"tv"`, total variation, which is 1 minus the acceptance chance.
        layers: if set, the draft is cut to this many layers before training, spread from its first layer to its last.
        rows_per_step: answers in each step, per data-parallel shard of the mesh.
    """

    loss: str = "kl"
    layers: int | None = None
    epochs: int = 1
    learning_rate: float = 1e-4
    rows_per_step: int = 4

    def __post_init__(self) -> None:
        if self.loss not in DIVERGENCES:
            raise InputError(f"loss must be one of {', '.join(DIVERGENCES)}; got {self.loss!r}")
        require_positive(self.learning_rate, "learning_rate")
        for name in ("epochs", "rows_per_step", *(["layers"] if self.layers is not None else [])):
            whole_number(getattr(self, name), name, least=1, most=2**20)


@dataclasses.dataclass(frozen=True)
class Distilled:
    """The fine-tuned draft, and a report that compares it with the original: their acceptance rates on held-out
    answers, with 1 and with 4 candidates.
    """

    draft: Transformer
    report: dict[str, Any]


@standard_promotion()
def distill(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    out: str | os.PathLike[str],
    *,
    recipe: DistillRecipe | None = None,
    work: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **answering: Any,
) -> Distilled:
    """Fine-tunes the pipeline's draft in float32, on its mesh if it has one, and saves it to `out`.

    A second call resumes an interrupted run. The other arguments are those of `train_head`.
    """
    recipe = recipe or DistillRecipe()
    work = checked_work_folder(out, work)
    target = pipeline.target
    original = pipeline.draft
    if not isinstance(original, Transformer):
        raise InputTypeError("the pipeline needs a draft that came from load_model or from_params")
    whole_weights(original)  # This refuses a quantised draft, which has no floats to train.
    check_keeps_inputs(
        out, *(model.source for model in (target, original) if isinstance(model, Transformer))
    )
    draft = original if recipe.layers is None else keep_layers(original, recipe.layers)
    answering |= {"seed": seed, "progress": progress, "output_lock": store.reserved(out, "model")}
    with training_corpus(pipeline, prompts, work, **answering) as corpus:
        trained, report = _train(corpus, original, draft, recipe, seed=seed, progress=progress)
        save_model(trained, out, tokenizer=pipeline.tokenizer)
        report["settings"] |= pipeline.describe()
        return Distilled(trained, report | _held_out(corpus, original, trained))


def _train(
    corpus: Corpus,
    original: Transformer,
    draft: Transformer,
    recipe: DistillRecipe,
    *,
    seed: int,
    progress: bool,
) -> tuple[Transformer, dict[str, Any]]:
    """Trains `draft`, and returns it with a report.

    `draft` is `original`, or a copy of it with fewer layers. `original` only names the folder of the training's
    checkpoints.
    """
    indices = corpus.indices(Split.TRAINING, Split.CALIBRATION)
    rows = recipe.rows_per_step * placement_of(corpus.target).data_ways
    steps = recipe.epochs * math.ceil(len(indices) / rows)

    def batch_at(step: int) -> tuple[Model, Answers]:
        return corpus.target, corpus.answers(
            [indices[each] for each in loop.shuffled(len(indices), rows, step, seed)]
        )

    def loss(draft: Model, target: Model, batch: Answers) -> Array:
        def by_row(draft: Model, target: Model, batch: Answers) -> Array:
            hidden = batch.before_each_token(hidden_states(draft, batch.sequences))
            values = divergences(DIVERGENCES[recipe.loss], target, draft, batch.hidden, hidden)
            return jnp.where(batch.mask, values, 0).sum(-1)

        return (
            placement_of(target).run(by_row, draft, target, batch, batch=rows).sum()
            / batch.lengths.sum()
        )

    settings = {**dataclasses.asdict(recipe), "rows": rows, "seed": seed}
    trained = loop.fit(
        jax.tree.map(lambda array: array.astype(jnp.float32), draft),
        loss,
        loop.adamw(recipe.learning_rate, steps),
        batch_at,
        steps=steps,
        folder=corpus.stage_folder("distilling", settings, original),
        progress=progress,
    )
    return trained, {"settings": settings, "training_answers": len(indices)}


def _held_out(corpus: Corpus, original: Model, trained: Model) -> dict[str, Any]:
    """Compares the two drafts' acceptance rates at temperature 1 on the held-out answers.

    The 95% intervals come from a paired bootstrap over the answers.
    """

    def sums(draft: Model, answer: Answers) -> Float[np.ndarray, "k"]:
        sampling = Sampling().for_batch(1)
        key = jax.random.key(answer.indices[0])
        found = summed_acceptance(
            corpus.target, draft, answer, sampling, key, rates=_rates, k=_CANDIDATES
        )
        return to_host(found)["accepted"][0]

    answers = (corpus.answers([index]) for index in corpus.indices(Split.HELD_OUT))
    by_answer = [
        (answer.lengths[0], sums(original, answer), sums(trained, answer)) for answer in answers
    ]
    lengths, before, after = map(np.array, zip(*by_answer, strict=True))
    acceptance = {
        f"k={k}": {
            name: dict(
                zip(("value", "interval"), ratio_of_totals(each[:, k - 1], lengths), strict=True)
            )
            for name, each in {"before": before, "after": after, "gain": after - before}.items()
        }
        for k in (1, _CANDIDATES)
    }
    return {
        "held_out_answers": len(lengths),
        "held_out_tokens": int(lengths.sum()),
        "acceptance": acceptance,
    }


def _rates(p: Distribution, q: Distribution, uniforms: Float[Array, "k 2"]) -> Rates:
    # With one candidate the acceptance rate is exactly `sum(min(p, q))`, which replaces the random estimate.
    return {"accepted": acceptance_at_k(p, q, uniforms).at[0].set(jnp.minimum(p, q).sum())}


def divergences(
    measure: Callable[[Logprobs, Logprobs], Array],
    target: Model,
    draft: Model,
    target_hidden: Float[Array, "batch tokens width"],
    draft_hidden: Float[Array, "batch tokens draft_width"],
) -> Float[Array, "batch tokens"]:
    """Returns the divergence `measure` between the target's and the draft's next-token distributions at each position,
    given their last hidden states.

    If one vocabulary is padded, only the shared tokens count.
    """
    shared = min(target.vocab_size, draft.vocab_size)

    def chunk(target_hidden: Array, draft_hidden: Array) -> Array:
        both = target.logits(target_hidden.astype(jnp.float32)), draft.logits(draft_hidden)
        return measure(*(jax.nn.log_softmax(logits[..., :shared]) for logits in both))

    return map_positions(chunk, target_hidden, draft_hidden)
