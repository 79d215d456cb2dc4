"""The record of where a model came from."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mcsd_jax.system.errors import InputError

GENERATION = "generation_config"


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a model came from. All sources compare equal, so that `jit` reuses its programs for another checkpoint.

    Attributes:
        config: the contents of `config.json`, with the generation config added under one key, so that a model that
            `from_params` builds from this config keeps both.
        generation_config: the contents of `generation_config.json`.
        name: what to call the model in messages and reports.
        location: the hub name or folder that has its tokenizer, if any does.
        revision: the hub commit.
    """

    config: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    generation_config: Mapping[str, Any] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    name: str = dataclasses.field(default="unnamed model", compare=False)
    location: str | None = dataclasses.field(default=None, compare=False)
    revision: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(
        cls, config: Mapping[str, Any], generation_config: Mapping[str, Any] | None, *origin: Any
    ) -> "Source":
        """Builds a `Source`. If `generation_config` is None, any `config["generation_config"]` is used.

        `origin` holds the remaining fields: the name, the location and the revision.
        """
        generation_config = (
            config.get(GENERATION) if generation_config is None else generation_config
        )
        if not isinstance(generation_config, Mapping) or not generation_config:
            return cls(config, {}, *origin)
        return cls({**config, GENERATION: generation_config}, generation_config, *origin)

    @property
    def eos_ids(self) -> tuple[int, ...]:
        given = (settings.get("eos_token_id") for settings in (self.generation_config, self.config))
        ids: Any = next((ids for ids in given if ids is not None), [])
        ids = ids if isinstance(ids, list | tuple) else [ids]
        if not all(isinstance(token, int) for token in ids):
            raise InputError(
                f"{self.name}: eos_token_id must be a token id or a list of them, got {ids}"
            )
        return tuple(ids)
