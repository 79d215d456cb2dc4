"""Training an acceptance head (SpecDec++, Huang et al., arXiv 2405.19715)."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.head import (
    GREEDY,
    SAMPLED,
    Candidate,
    Head,
    HeadRecord,
    confidence_features,
    draft_shape,
)
from mcsd_jax.lab.corpus.answering import training_corpus
from mcsd_jax.lab.corpus.stored import Corpus, Split
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.calibration import logistic_fit, score_predictions
from mcsd_jax.lab.train.examples import Examples, build_examples
from mcsd_jax.lab.train.folders import checked_work_folder
from mcsd_jax.loading import store
from mcsd_jax.loading.heads import save_head
from mcsd_jax.models.protocol import Model
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.vocabulary import vocabulary_digest

_READ_OUTS = {"sampled": SAMPLED, "greedy": GREEDY}
_EXAMPLES_PER_STEP = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadRecipe:
    """The settings of `train_head`.

    An acceptance head has two outputs, or read-outs: one predicts acceptance under sampling, and one under greedy
    decoding.

    SpecDec++'s own settings are `rejection_weight=6, mixing_ratio=0.15, calibrate=False, use_confidence=False`.

    Attributes:
        blocks: residual blocks before the read-outs.
        rejection_weight: how much more a rejection counts in the loss than an acceptance.
        mixing_ratio: if set, the draft is fed this share of the target's tokens among its own, as in SpecDec++. By
            default each drafted token sees only the target's answer before it, as in decoding when all earlier tokens
            are accepted.
        calibrate: refit the read-outs' scale and offset on examples that were not trained on, so that predictions are
            probabilities.
        use_confidence: let the read-outs see the draft's probability for the token.
        draws: tokens drafted at each position of each answer.
        judges: when the head predicts a token's acceptance. `"drawn"` does so as soon as the token is drawn, from its
            embedding and its parent's hidden state. `"fed"` waits until the draft has read the token, as in SpecDec++.
            The default is `"drawn"`, unless `mixing_ratio` is set, `use_confidence` is off, or the work folder has a
            `"fed"` run with these settings to resume.
    """

    blocks: int = 3
    rejection_weight: float = 1.0
    mixing_ratio: float | None = None
    calibrate: bool = True
    use_confidence: bool = True
    draws: int = 4
    epochs: int = 2
    learning_rate: float = 3e-4
    judges: str | None = None

    def __post_init__(self) -> None:
        for name, least, most in (("blocks", 0, 1024), ("draws", 1, 1024), ("epochs", 1, 2**20)):
            whole_number(getattr(self, name), name, least=least, most=most)
        for name in ("rejection_weight", "learning_rate"):
            require_positive(getattr(self, name), name)
        if self.mixing_ratio is not None and not 0 <= self.mixing_ratio < 1:
            raise InputError(
                f"mixing_ratio must be at least 0 and under 1, got {self.mixing_ratio}"
            )
        if self.judges not in (None, "drawn", "fed"):
            raise InputError(f"judges must be drawn or fed, got {self.judges!r}")
        if self.judges == "drawn" and not self.judges_drawn:
            raise InputError(
                "a head that judges at the draw needs the confidence, and takes no mixing_ratio; use fed"
            )

    @property
    def judges_drawn(self) -> bool:
        return self.judges != "fed" and self.mixing_ratio is None and self.use_confidence


@dataclasses.dataclass(frozen=True)
class TrainedHead:
    """The trained head, and a report of its loss and calibration error on held-out examples.

    The report also scores two baselines: a constant, and the draft's own probability.
    """

    head: Head
    report: dict[str, Any]


@standard_promotion()
def train_head(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    out: str | os.PathLike[str],
    *,
    recipe: HeadRecipe | None = None,
    sampling: Sampling | None = None,
    work: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
    **answering: Any,
) -> TrainedHead:
    """Trains an acceptance head, which predicts whether the pipeline's target accepts a token from its draft model.

    The head is saved to `out`. A second call resumes an interrupted run.

    Args:
        sampling: the sampling settings under which the head learns to predict acceptance; by default temperature 1. Its
            second output, for greedy decoding, is always trained too.
        work: where the answers, examples and training state are kept; by default `out` with `-work` added.
        answering: `max_new_tokens`, `max_prompt_tokens`, `batch_size`, and the options of `Pipeline.encode`.
    """
    recipe = recipe or HeadRecipe()
    sampling = sampling or Sampling()
    work = checked_work_folder(out, work)
    if (draft := pipeline.draft) is None or isinstance(draft, Drafter):
        raise InputError("a head is trained for a draft model; give the pipeline one")
    answering |= {
        "sampling": sampling,
        "seed": seed,
        "progress": progress,
        "output_lock": store.reserved(out, "head"),
    }
    with training_corpus(pipeline, prompts, work, **answering) as corpus:
        trained = _train(pipeline, draft, corpus, recipe, sampling, seed=seed, progress=progress)
        save_head(trained.head, out)
    return trained


def _train(
    pipeline: Pipeline,
    draft: Model,
    corpus: Corpus,
    recipe: HeadRecipe,
    sampling: Sampling,
    *,
    seed: int,
    progress: bool,
) -> TrainedHead:
    drafting: dict[str, Any] = {
        "draws": recipe.draws,
        "mixing_ratio": recipe.mixing_ratio,
        "seed": seed,
    }
    stored_recipe = {
        name: value for name, value in dataclasses.asdict(recipe).items() if name != "judges"
    }
    # If the recipe leaves `judges` unset, and the work folder has a run that was trained with `judges="fed"`, we resume
    # that run rather than start again with the default.
    if recipe.judges is None and store.holds_save(
        corpus.stage_folder("training", drafting | stored_recipe, draft)
    ):
        recipe = dataclasses.replace(recipe, judges="fed")
    if recipe.judges_drawn:
        drafting["judges_drawn"] = True
    policy = sampling.for_batch(1).holding_back(np.array(pipeline.eos_ids, np.int32))
    folder = corpus.stage_folder("examples", drafting, draft)
    examples = build_examples(corpus, draft, folder, sampling=policy, progress=progress, **drafting)

    counts = examples.counts(Split.TRAINING)
    sample = examples.sample(Split.TRAINING)
    steps = max(recipe.epochs * int(counts.sum()) // _EXAMPLES_PER_STEP, 1)
    head = Head.init(
        draft, jax.random.key(seed), blocks=recipe.blocks, judges_drawn=recipe.judges_drawn
    )
    size = np.sqrt(np.square(sample.hidden, dtype=np.float32).mean(0)) + 1e-3
    head = dataclasses.replace(
        head, input_scale=jnp.asarray(1 / size), readout=jnp.zeros_like(head.readout)
    )
    # The head starts as the best logistic regression on the draft's probability alone. Its residual blocks then
    # have to learn only what that misses.
    head = _refit(head, sample, recipe.use_confidence, rescale=False)

    def batch_at(step: int) -> tuple[Examples]:
        numbers = np.random.default_rng([seed, step]).integers(
            counts.sum(), size=_EXAMPLES_PER_STEP
        )
        return (examples.take(Split.TRAINING, counts, numbers),)

    def loss(trained: dict[str, PyTree], batch: Examples) -> Array:
        logits = _logits(dataclasses.replace(head, **trained), batch)
        accepted = batch.labels
        rejected = recipe.rejection_weight * (1 - batch.labels)
        return -(
            accepted * jax.nn.log_sigmoid(logits) + rejected * jax.nn.log_sigmoid(-logits)
        ).mean()

    trained = loop.fit(
        {
            name: getattr(head, name)
            for name in ("blocks", "block_biases", "readout", "bias", "joint", "joint_readout")
        },
        loss,
        loop.adamw(recipe.learning_rate, steps, weight_decay=0.1),
        batch_at,
        steps=steps,
        folder=corpus.stage_folder("training", drafting | stored_recipe, draft),
        progress=progress,
    )
    models = pipeline.describe()
    numbers = {name: float(value) for name, value in sampling.numbers().items()}
    record = HeadRecord(
        draft_shape(draft),
        vocabulary_digest(pipeline.tokenizer),
        models["draft"],
        models["target"],
        numbers,
    )
    head = dataclasses.replace(head, **trained, record=record)
    if recipe.calibrate:
        head = _refit(head, examples.sample(Split.CALIBRATION), recipe.use_confidence, rescale=True)
    held_out = examples.sample(Split.HELD_OUT)
    settings = {
        **models,
        **numbers,
        **stored_recipe,
        "judges": "drawn" if recipe.judges_drawn else "fed",
        "seed": seed,
    }
    sizes = {"training_examples": int(counts.sum()), "held_out_examples": len(held_out.labels)}
    return TrainedHead(
        head,
        {"settings": settings, **sizes, "held_out": _scores(head, held_out, sample.labels.mean(0))},
    )


def _logits(head: Head, examples: Examples) -> Float[Array, "examples 2"]:
    """Returns the head's two logits for each example, for sampled and for greedy decoding.

    Each logit is computed from the draft's probability for the token under that kind of decoding.
    """

    def of(index: int) -> Array:
        candidate = None
        if examples.embedding is not None and examples.sharpness is not None:
            candidate = Candidate(examples.embedding, examples.sharpness[:, index])
        return head.logits(examples.hidden, examples.confidence[:, index], candidate)[:, index]

    return jnp.stack([of(index) for index in _READ_OUTS.values()], axis=-1)


def _refit(head: Head, examples: Examples, use_confidence: bool, *, rescale: bool) -> Head:
    """Fits the bias and the weights on the draft's confidence, for each of the head's two outputs, by logistic
    regression on the `examples`.

    With `rescale`, the regression also fits a scale for the residual blocks' output, which calibrates a trained head.
    """
    bare = dataclasses.replace(
        head, confidence_readout=0 * head.confidence_readout, bias=0 * head.bias
    )
    from_blocks = np.asarray(_logits(bare, examples))
    fitted = []
    for index in _READ_OUTS.values():
        confidence = np.asarray(confidence_features(examples.confidence[:, index]))
        features = np.column_stack(
            [from_blocks[:, index] * rescale, confidence * use_confidence, np.ones(len(confidence))]
        )
        fitted.append(logistic_fit(features, np.asarray(examples.labels[:, index])))
    weights = jnp.asarray(np.stack(fitted, axis=-1), jnp.float32)
    readouts: dict[str, PyTree] = {"readout": head.readout, "joint_readout": head.joint_readout}
    if rescale:
        readouts = jax.tree.map(lambda readout: readout * weights[0], readouts)
    return dataclasses.replace(head, **readouts, confidence_readout=weights[1:-1], bias=weights[-1])


def _scores(
    head: Head, examples: Examples, constant: Float[Array, "2"]
) -> dict[str, dict[str, dict[str, float]]]:
    """Returns the loss and calibration error of the head and of two baselines, for sampled and for greedy decoding."""
    predictions = {
        "head": np.asarray(jax.nn.sigmoid(_logits(head, examples))),
        "constant": np.broadcast_to(constant, examples.labels.shape),
        "draft's probability": np.asarray(examples.confidence),
    }
    return {
        mode: {
            name: score_predictions(each[:, index], np.asarray(examples.labels[:, index]))
            for name, each in predictions.items()
        }
        for mode, index in _READ_OUTS.items()
    }
