"""Training an EAGLE-3 drafter (Li et al., arXiv 2503.01840) for any target."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcsd_jax.core.arrays import require_positive, standard_promotion, whole_number
from mcsd_jax.core.prompts import Prompt
from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.lab.corpus.answering import work_folder
from mcsd_jax.lab.corpus.texts import unpacked, with_states
from mcsd_jax.lab.train import loop
from mcsd_jax.lab.train.corpus import Corpus, gather
from mcsd_jax.lab.train.first_weights import first_weights, new_config, output_rows
from mcsd_jax.lab.train.unrolled import Batch, Scores, mean_loss, score
from mcsd_jax.loading import store
from mcsd_jax.loading.drafter_configs import OURS, design_of, usual_layers
from mcsd_jax.loading.drafters import beside, check_exportable, load_drafter, save_drafter
from mcsd_jax.models.protocol import Model, placement_of, platform_of
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.models.transformer import Source
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.hosts import to_host
from mcsd_jax.system.locks import locked_folder
from mcsd_jax.text.chat import as_prompts

Name = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterRecipe:
    """What to train, and how.

    Attributes:
        layers: the target's layers whose inputs it reads; by default an early, the middle and a late one.
        vocabulary: it drafts only this many of the commonest tokens in the answers.
        ff_width: of its feed-forward part; by default twice the target's width.
        steps: levels of a tree that the loss looks down. Each costs as much as the first.
        learning_rate: by default 1 over the target's width.
        rows_per_step: texts in each update, for each part of the mesh's data axis.
    """

    layers: Sequence[int] | None = None
    vocabulary: int = 32_000
    ff_width: int | None = None
    steps: int = 5
    epochs: int = 4
    learning_rate: float | None = None
    rows_per_step: int = 4

    def __post_init__(self) -> None:
        for name, most in {"vocabulary": 2**24, "steps": 16, "epochs": 2**20, "rows_per_step": 2**20}.items():
            whole_number(getattr(self, name), name, least=1, most=most)
        if self.ff_width is not None:
            whole_number(self.ff_width, "ff_width", least=1, most=2**20)
        if self.learning_rate is not None:
            require_positive(self.learning_rate, "learning_rate")


@dataclasses.dataclass(frozen=True)
class TrainedDrafter:
    """The drafter as `load_drafter` gives it, and its held-out acceptance at each depth."""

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
    """Train a drafter for the pipeline's target, on its mesh if it has one, and save it to `out`.

    Run again, it goes on from where it was stopped. The other arguments are those of `train_head`.

    Args:
        answers: a text for each prompt, in place of the target's own answer, which is the better teacher.
        export: a folder that also gets the drafter, in SpecForge's layout.
        keep_states: false runs the target again in each epoch, and saves 8 bytes x its width of disk for each token.
    """
    recipe, work, target = recipe or DrafterRecipe(), work_folder(out, work), pipeline.target
    design = _design(pipeline, recipe)
    store.check_destination(out, "drafter")
    if export is not None:
        check_exportable(design, export)
        exported = Path(export).expanduser().resolve()
        for other in (Path(each).expanduser().resolve() for each in (out, work)):
            if exported.is_relative_to(other) or other.is_relative_to(exported):
                raise InputError(f"the export needs a folder of its own, and {export} clashes with {other}")
    settings: dict[str, Any] = {"layers": design.layers, "keep_states": keep_states, "seed": seed, "progress": progress}
    corpus = gather(pipeline, as_prompts(prompts)[0], answers, work, **settings, **answering)
    with store.reserved(out, "drafter"), locked_folder(work):
        trained, report = _train(target, design, corpus, recipe, work, seed=seed, progress=progress)
        # `tree="auto"` goes by this figure, since a drafter for one kind of text would fail a look at any other.
        ours = design.source.config[OURS] | {"acceptance": report["held_out"][0]["sampled"]}
        source = dataclasses.replace(design.source, config={**design.source.config, OURS: ours})
        save_drafter(TreeDrafter(dataclasses.replace(trained, source=source)), out)
    drafter = load_drafter(out, target)
    if export is not None:
        save_drafter(drafter, export, format="specforge")
    models = {name: value for name, value in pipeline.describe().items() if not name.startswith(("draft", "head"))}
    return TrainedDrafter(drafter, report | {"settings": report["settings"] | models})


def _design(pipeline: Pipeline, recipe: DrafterRecipe) -> Any:
    target, shape = pipeline.target, shape_of(pipeline.target)
    covered = min(recipe.vocabulary, target.vocab_size)
    config = new_config(shape["width"], recipe.ff_width, target.vocab_size, covered, target.context_length)
    layers = usual_layers(shape["depth"]) if recipe.layers is None else recipe.layers
    config[OURS] = {"layers": list(layers), "target": pipeline.describe()["target"]}
    config["num_target_layers"] = shape["depth"]
    return beside(dataclasses.replace(design_of(config, **shape), source=Source(config)), target)


def _train(
    target: Model, design: Eagle3, corpus: Corpus, recipe: DrafterRecipe, work: Path, *, seed: int, progress: bool
) -> tuple[Eagle3, dict[str, Any]]:
    ids = np.sort(np.argsort(-corpus.counts, kind="stable")[: design.outputs]).astype(np.int32)
    design = dataclasses.replace(
        design, subset=Subset.of(ids, target.vocab_size) if len(ids) < target.vocab_size else None
    )
    rows = output_rows(target, ids, np.eye(design.target_width, dtype=np.float32)[None])
    start = first_weights(design, to_host(rows), _sample_states(target, corpus), jax.random.key(seed))
    size = recipe.rows_per_step * placement_of(target).data_ways
    steps = recipe.epochs * -(-len(corpus.training) // size)
    fast = getattr(target, "dtype", None) == jnp.bfloat16 and platform_of(target).trains_in_bfloat16

    def batch_at(step: int) -> tuple[Any, ...]:
        return (
            design,
            target,
            rows,
            corpus.batch([corpus.training[i] for i in loop.shuffled(len(corpus.training), size, step, seed)]),
        )

    def loss(weights: dict[str, Array], design: Eagle3, *given: Any) -> Array:
        weights = jax.tree.map(lambda array: array.astype(jnp.bfloat16), weights) if fast else weights
        return mean_loss(_score(dataclasses.replace(design, weights=weights), *given, recipe.steps))

    rate = recipe.learning_rate or 1 / design.target_width
    settings = dataclasses.asdict(recipe) | {"layers": design.layers, "learning_rate": rate, "rows": size, "seed": seed}
    folder = loop.stage_folder(work, "drafter", settings | {"texts": corpus.texts.path.name})
    weights = loop.fit(
        start.weights,
        loss,
        loop.adamw(rate, steps, weight_decay=0.1),
        batch_at,
        steps=steps,
        folder=folder,
        progress=progress,
    )
    trained = dataclasses.replace(design, weights=weights)
    sizes = {
        "training_texts": len(corpus.training),
        "training_tokens": int(corpus.counts.sum()),
        "held_out_texts": len(corpus.held_out),
    }
    return trained, {"settings": settings, **sizes, "held_out": _held_out(trained, target, rows, corpus, recipe.steps)}


def _sample_states(target: Model, corpus: Corpus) -> list[np.ndarray]:
    """Those that the drafter reads, along a few answers."""
    texts, layers = [corpus.texts.read(index) for index in corpus.training[:8]], corpus.texts.layers
    known: Any = [with_states(target, text, layers) if text.states is None else text for text in texts]
    states: Any = unpacked(jnp.concatenate([text.states[text.start - 1 :] for text in known]), len(layers))[0]
    return to_host(states)


def _held_out(drafter: Eagle3, target: Model, rows: Array, corpus: Corpus, steps: int) -> list[dict[str, float]]:
    """At each depth, the chance that a node's first child is accepted, given that the node is."""
    scores = [to_host(_score(drafter, target, rows, corpus.batch([index]), steps)) for index in corpus.held_out]
    totals = jax.tree.map(lambda *each: np.concatenate(each).sum(0), *scores)
    return [
        {"depth": step + 1, "greedy": float(agreed / max(tokens, 1)), "sampled": float(overlap / max(tokens, 1))}
        for step, (tokens, _, agreed, overlap) in enumerate(zip(*totals, strict=True))
    ]


@functools.partial(jax.jit, static_argnums=4)
def _score(drafter: Eagle3, target: Model, rows: Array, batch: Batch, steps: int) -> Scores:
    def run(drafter: Eagle3, target: Model, rows: Array, batch: Batch) -> Scores:
        return score(drafter, target, rows, placement_of(target).constrain(batch, "batch"), steps)

    return placement_of(target).run(run, drafter, target, rows, batch, batch=len(batch.tokens))
