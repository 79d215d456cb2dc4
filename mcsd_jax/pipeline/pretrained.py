"""Loads a pipeline's models by name, and checks that they belong together."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh
from jax.typing import DTypeLike

from mcsd_jax.core.sharding import Axes, Placement
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.head_function import AnyHead, HeadLike, as_head
from mcsd_jax.draft.suffix import SUFFIX, SuffixDrafter
from mcsd_jax.draft.translated import TranslatedDraft
from mcsd_jax.loading.drafters import DrafterFiles, means_head
from mcsd_jax.loading.gguf.finding import names_gguf
from mcsd_jax.loading.heads import load_head
from mcsd_jax.loading.load import Checkpoint, draft_placement
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.layout import layout
from mcsd_jax.models.protocol import Model, backbone
from mcsd_jax.pipeline import translation
from mcsd_jax.planning.wiring import with_best_wiring
from mcsd_jax.system.errors import InputError
from mcsd_jax.text import vocabulary

Name = str | os.PathLike[str]


class LoadedModels(NamedTuple):
    target: Model
    draft: Model | Drafter | None
    tokenizer: Tokenizer
    head: AnyHead | None


def load_models(
    target: Name | Checkpoint,
    draft: Name | None,
    *,
    dtype: DTypeLike,
    mesh: Mesh | None,
    axes: Axes | None,
    head: HeadLike | Name | None,
    tokenizer: Tokenizer | Name | None,
    draft_layers: Sequence[int] | None,
    draft_rope_theta: float | None,
    translate_draft: bool,
    int8_target: bool,
) -> LoadedModels:
    """Does the work of `Pipeline.from_pretrained`. It checks configs and tokenizers before it downloads any weights."""
    target_files = target if isinstance(target, Checkpoint) else Checkpoint.open(target)
    drafts_from_answers = draft == SUFFIX and not Path(SUFFIX).is_dir()
    if drafts_from_answers:
        draft = None

    drafter_files = None
    if draft is not None:
        drafter_files = (
            DrafterFiles.head_of(target_files) if means_head(draft) else DrafterFiles.find(draft)
        )
    if drafter_files is not None:
        design = drafter_files.design(
            target_files.architecture.shape, draft_layers, draft_rope_theta
        )
    elif draft_layers is not None or draft_rope_theta is not None:
        raise InputError(
            "draft_layers and draft_rope_theta are for an EAGLE-3 or DFlash drafter; leave them out"
        )

    draft_files = None if draft is None or drafter_files else Checkpoint.open(draft)
    if translate_draft and draft_files is None:
        raise InputError(translation.NEEDS_DRAFT_MODEL)
    must_match = None if draft_files is None or translate_draft else draft_files.source
    tokenizer = vocabulary.pair_tokenizer(target_files.source, must_match, tokenizer)
    loaded_head = opened_head(head)

    model = target_files.load(dtype, Placement.on(mesh, axes), int8=int8_target)
    loaded_draft: Model | Drafter | None = None
    if draft_files is not None:
        placement = draft_placement(layout(draft_files.architecture), mesh, axes)
        loaded_draft = draft_files.load(dtype, placement)
    elif drafter_files is not None:
        drafter = drafter_files.load(design, model, dtype=dtype)
        loaded_draft = with_best_wiring(model, drafter, tokenizer)
    elif drafts_from_answers:
        loaded_draft = SuffixDrafter.build(learns=True)
    return LoadedModels(model, loaded_draft, tokenizer, loaded_head)


def opened_head(head: HeadLike | Name | None) -> AnyHead | None:
    """Returns an acceptance head, which predicts whether a drafted token will be accepted.

    `head` may be the head itself, a function, or the name of its folder.
    """
    return load_head(head) if isinstance(head, str | os.PathLike) else as_head(head)


def check_draft_and_head(
    draft: Model | Drafter | None, head: AnyHead | None, tokenizer: Tokenizer
) -> None:
    """Raises if a translated draft or an acceptance head is for another tokenizer, or if a head has no draft."""
    if isinstance(draft, TranslatedDraft) and draft.vocabulary != vocabulary.vocabulary_digest(
        tokenizer
    ):
        raise InputError(
            "the draft was translated for another tokenizer; call translate_draft with this target"
        )
    if head is not None and draft is None:
        raise InputError("head predicts a draft's acceptance; pass a draft too")
    if draft is None or not isinstance(head, Head):
        return
    # We build a GGUF file's tokenizer ourselves, so its digest may change between releases. For a GGUF draft, it is
    # enough that the head was trained for a draft of the same name.
    name = backbone(as_drafter(draft)).source.name
    if name == head.record.draft and names_gguf(name):
        return
    if head.record.tokenizer not in (None, vocabulary.vocabulary_digest(tokenizer)):
        raise InputError(
            f"head was trained for {head.record.draft}, which has another tokenizer; train a new one"
        )
