"""Training an EAGLE-3 drafter (Li et al., arXiv 2503.01840) for any target."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.lab.corpus.answering import training_corpus
from mcsd_jax.lab.corpus.states import teacher_force, unpacked
from mcsd_jax.lab.corpus.stored import Corpus
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.first_weights import first_weights, new_config, output_rows
from mcsd_jax.lab.train.folders import checked_work_folder
from mcsd_jax.lab.train.unrolled import Batch, Scores, mean_loss, score
from mcsd_jax.loading import store
from mcsd_jax.loading.drafter_configs import OURS, design_of, usual_layers
from mcsd_jax.loading.drafters import beside, check_exportable, load_drafter, save_drafter
from mcsd_jax.models.protocol import Model, placement_of, platform_of
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.models.transformer import Source
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.destinations import is_within
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host

Name = str | os.PathLike[str]

_HELD_OUT_EVERY = 32
_MAX_HELD_OUT = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterRecipe:
    """The settings of `train_drafter`: the drafter's architecture, and how it is trained.

    Attributes:
        layers: the target's layers whose inputs the drafter reads; by default an early, the middle and a late one.
        vocabulary: the drafter proposes only this many of the commonest tokens in the answers.
        ff_width: the width of its feed-forward part; by default twice the target's width.
        steps: how many consecutive drafted tokens the loss covers. Each adds as much compute as the first.
        learning_rate: by default 1 over the target's width.
        rows_per_step: texts in each update, per data-parallel shard of the mesh.
    """

    layers: Sequence[int] | None = None
    vocabulary: int = 32_000
    ff_width: int | None = None
    steps: int = 5
    epochs: int = 4
    learning_rate: float | None = None
    rows_per_step: int = 4

    def __post_init__(self) -> None:
        for name, most in {
            "vocabulary": 2**24,
            "steps": 16,
            "epochs": 2**20,
            "rows_per_step": 2**20,
        }.items():
            whole_number(getattr(self, name), name, least=1, most=most)
        if self.ff_width is not None:
            whole_number(self.ff_width, "ff_width", least=1, most=2**20)
        if self.learning_rate is not None:
            require_positive(self.learning_rate, "learning_rate")


@dataclasses.dataclass(frozen=True)
class TrainedDrafter:
    """The trained drafter, as `load_drafter` would return it, and a report of its acceptance rate on held-out answers
    at each depth of a draft.
    """

    drafter: TreeDrafter
    report: dict[str, Any]


@standard_promotion()
def train_drafter(
    pipeline: Pipeline,
    prompts: Sequence[Prompt],
    out: Name,
    *,
    answers: Sequence[str] | None = None,
    recipe: DrafterRecipe | None = None,
    export: Name | None = None,
    keep_states: bool = True,
    work: Name | None = None,
    seed: int = 0,
    progress: bool = True,
    **answering: Any,
) -> TrainedDrafter:
    """Trains a drafter for the pipeline's target, on its mesh if it has one, and saves it to `out`.

    A second call resumes an interrupted run. The other arguments are those of `train_head`.

    Args:
        answers: a text to train on for each prompt. By default the target writes the answers, which trains a better
            drafter.
        export: a folder in which to save a second copy, in SpecForge's layout.
        keep_states: whether to store the target's hidden states on disk, which takes 8 bytes times the target's
            width for each token. If false, the target computes them again in each epoch.
    """
    recipe = recipe or DrafterRecipe()
    work = checked_work_folder(out, work)
    target = pipeline.target
    design = _design(pipeline, recipe)
    output_lock = store.reserved(out, "drafter")
    if export is not None:
        check_exportable(design, export)
        for other in (out, work):
            if is_within(export, other) or is_within(other, export):
                raise InputError(
                    f"the export needs a folder of its own, and {export} clashes with {other}"
                )
    answering |= {"answers": answers, "layers": design.layers, "seed": seed, "progress": progress}
    with training_corpus(pipeline, prompts, work, output_lock=output_lock, **answering) as corpus:
        trained, report = _train(
            corpus, design, recipe, keep_states=keep_states, seed=seed, progress=progress
        )
        # The held-out acceptance rate is saved with the drafter, for `tree="auto"`. That would otherwise measure
        # acceptance on a built-in text, and misjudge a drafter that was trained for one domain.
        ours = design.source.config[OURS] | {"acceptance": report["held_out"][0]["sampled"]}
        source = dataclasses.replace(design.source, config={**design.source.config, OURS: ours})
        save_drafter(TreeDrafter(dataclasses.replace(trained, source=source)), out)
    drafter = load_drafter(out, target)
    if export is not None:
        save_drafter(drafter, export, format="specforge")
    models = {
        name: value
        for name, value in pipeline.describe().items()
        if not name.startswith(("draft", "head"))
    }
    return TrainedDrafter(drafter, report | {"settings": report["settings"] | models})


def _design(pipeline: Pipeline, recipe: DrafterRecipe) -> Eagle3:
    """Returns the architecture of a new EAGLE-3 drafter for the pipeline's target, without weights."""
    target = pipeline.target
    shape = shape_of(pipeline.target)
    covered = min(recipe.vocabulary, target.vocab_size)
    config = new_config(
        shape["width"], recipe.ff_width, target.vocab_size, covered, target.context_length
    )
    layers = usual_layers(shape["depth"]) if recipe.layers is None else recipe.layers
    config[OURS] = {"layers": list(layers), "target": pipeline.describe()["target"]}
    config["num_target_layers"] = shape["depth"]
    design = beside(dataclasses.replace(design_of(config, **shape), source=Source(config)), target)
    assert isinstance(design, Eagle3)
    return design


def _train(
    corpus: Corpus,
    design: Eagle3,
    recipe: DrafterRecipe,
    *,
    keep_states: bool,
    seed: int,
    progress: bool,
) -> tuple[Eagle3, dict[str, Any]]:
    """Chooses the drafter's vocabulary from the corpus, initialises and trains its weights, and returns it with a
    report.
    """
    target = corpus.target
    held_out = range(1, corpus.size, _HELD_OUT_EVERY)[:_MAX_HELD_OUT]
    training = [index for index in range(corpus.size) if index not in held_out]
    counts = np.zeros(target.vocab_size, np.int64)
    longest_answer = 1
    for index in range(corpus.size):
        tokens, start = corpus.text(index)
        np.add.at(counts, tokens[start:], int(index not in held_out))
        longest_answer = max(longest_answer, len(tokens) - start)
    ids = np.sort(np.argsort(-counts, kind="stable")[: design.outputs]).astype(np.int32)
    design = dataclasses.replace(
        design, subset=Subset.of(ids, target.vocab_size) if len(ids) < target.vocab_size else None
    )
    rows = output_rows(target, ids, np.eye(design.target_width, dtype=np.float32)[None])
    untrained = first_weights(
        design,
        to_host(rows),
        _sample_states(corpus, training[:8], design.layers),
        jax.random.key(seed),
    )
    size = recipe.rows_per_step * placement_of(target).data_ways
    steps = recipe.epochs * math.ceil(len(training) / size)
    uses_bfloat16 = (
        getattr(target, "dtype", None) == jnp.bfloat16 and platform_of(target).trains_in_bfloat16
    )

    def batch_of(indices: Sequence[int]) -> Batch:
        batch = Batch.of([corpus.text(index) for index in indices], longest_answer)
        if not keep_states:
            return batch
        return batch._replace(states=corpus.states(indices, batch.tokens.shape[1]))

    def batch_at(step: int) -> tuple[Eagle3, Model, Array, Batch]:
        return (
            design,
            target,
            rows,
            batch_of([training[i] for i in loop.shuffled(len(training), size, step, seed)]),
        )

    def loss(
        weights: dict[str, Array], design: Eagle3, target: Model, rows: Array, batch: Batch
    ) -> Array:
        if uses_bfloat16:
            weights = jax.tree.map(lambda array: array.astype(jnp.bfloat16), weights)
        return mean_loss(
            _score(dataclasses.replace(design, weights=weights), target, rows, batch, recipe.steps)
        )

    rate = recipe.learning_rate or 1 / design.target_width
    settings = dataclasses.asdict(recipe) | {
        "layers": design.layers,
        "learning_rate": rate,
        "rows": size,
        "seed": seed,
    }
    weights = loop.fit(
        untrained.weights,
        loss,
        loop.adamw(rate, steps, weight_decay=0.1),
        batch_at,
        steps=steps,
        folder=corpus.stage_folder("drafter", settings),
        progress=progress,
    )
    trained = dataclasses.replace(design, weights=weights)
    sizes = {
        "training_texts": len(training),
        "training_tokens": int(counts.sum()),
        "held_out_texts": len(held_out),
    }
    scores = [
        to_host(_score(trained, target, rows, batch_of([index]), recipe.steps))
        for index in held_out
    ]
    return trained, {"settings": settings, **sizes, "held_out": _acceptance_by_depth(scores)}


def _sample_states(
    corpus: Corpus, indices: Sequence[int], layers: tuple[int, ...]
) -> list[Float[np.ndarray, "tokens width"]]:
    """Returns the target's hidden states at the input of each of the `layers`, along the answers with these `indices`.

    The drafter's initial norms are fitted to this sample.
    """
    packed = [
        teacher_force(corpus.target, text, layers)[1][text.start - 1 :]
        for text in map(corpus.text, indices)
    ]
    return [np.asarray(each) for each in unpacked(jnp.concatenate(packed), len(layers))[0]]


def _acceptance_by_depth(scores: Sequence[Scores]) -> list[dict[str, float]]:
    """Returns, for each depth of a drafted chain, the chance that its token is accepted given that all earlier ones
    were, under greedy decoding and at temperature 1.
    """
    totals = jax.tree.map(lambda *each: np.concatenate(each).sum(0), *scores)
    return [
        {
            "depth": step + 1,
            "greedy": float(agreed / max(tokens, 1)),
            "sampled": float(overlap / max(tokens, 1)),
        }
        for step, (tokens, _, agreed, overlap) in enumerate(zip(*totals, strict=True))
    ]


@functools.partial(jax.jit, static_argnums=4)
def _score(drafter: Eagle3, target: Model, rows: Array, batch: Batch, steps: int) -> Scores:
    def run(drafter: Eagle3, target: Model, rows: Array, batch: Batch) -> Scores:
        return score(drafter, target, rows, placement_of(target).constrain(batch, "batch"), steps)

    return placement_of(target).run(run, drafter, target, rows, batch, batch=len(batch.tokens))
