"""Resolves what a drafter's config leaves ambiguous, by trying each interpretation on the built-in text.

Publishers differ on whether a layer's id means its input or its output, on which row of a block is the first
prediction, and on the scale of the embeddings. Some trainers also ignored the config's RoPE base. A choice of these
settings is called a wiring. The output is exact with any wiring, so the one that is accepted most is used.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from mcsd_jax import __version__
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.dflash import DFlash
from mcsd_jax.draft.sources.eagle3 import Eagle3
from mcsd_jax.draft.sources.network import Network, embedding_scale
from mcsd_jax.loading.drafter_configs import OURS, design_of, with_overrides
from mcsd_jax.loading.identity import digest, weights_digest
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import Model, backbone
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.planning.agreement import acceptance_by_root
from mcsd_jax.system.hosts import agreed_json
from mcsd_jax.system.memo import remembered
from mcsd_jax.system.notes import say

# If a drafter's first candidates are accepted at least this often, no other interpretation of its config is tried.
POOR_ACCEPTANCE = 0.6
_MIN_GAIN = 0.03
_MIN_STANDARD_ERRORS = 3
_USUAL_ROPE_THETA = 10_000.0  # A trainer that ignores the config gets this from `transformers`.

Wiring = Mapping[str, Any]  # These are arguments of `with_overrides`.


def with_best_wiring(target: Model, drafter: TreeDrafter, tokenizer: Tokenizer) -> TreeDrafter:
    """Returns the drafter under the interpretation of its ambiguous config that the target accepts most often.

    For example, a layer's id may mean its input or its output. The drafter changes only for a clear gain.

    Every host must call this, since the hosts agree on the result.
    """
    network = drafter.expander
    if not isinstance(network, Eagle3 | DFlash):
        return drafter
    choices = _alternatives(network, target)
    if not choices:
        return drafter

    def checked(wiring: Wiring) -> Wiring:
        if any(value not in choices[name] for name, value in wiring.items()):
            raise ValueError("this is no reading of the config")
        return wiring

    key = digest(
        [__version__, weights_digest(target), weights_digest(network), network.source.config]
    )
    wiring = remembered(
        "wirings", key, lambda: _search(target, network, tokenizer, choices), checked
    )
    if not wiring:
        return drafter
    settings = ", ".join(f"{name} {value}" for name, value in wiring.items())
    say(
        f"the drafter {network.source.name} is accepted clearly more often with {settings}, so it runs that way"
    )
    return TreeDrafter(_rewired(network, target, wiring))


def _alternatives(network: Network, target: Model) -> dict[str, Sequence[object]]:
    """Returns the other values to try for each ambiguous setting of a drafter's config.

    Settings that the user gave, or that `save_drafter` recorded, are left out.
    """
    depth = shape_of(target)["depth"]
    config = backbone(target).source.config
    shifted = ([layer + shift for layer in network.layers] for shift in (-1, 1))
    config = config.get("text_config") or config
    thetas = {
        _USUAL_ROPE_THETA,
        (config.get("rope_parameters") or config).get("rope_theta") or _USUAL_ROPE_THETA,
    }
    choices: dict[str, Sequence[object]] = {
        "layers": [layers for layers in shifted if min(layers) >= 0 and max(layers) <= depth],
        "rope_theta": [
            theta
            for theta in sorted(thetas)
            if _rewired(network, target, {"rope_theta": theta}).architecture != network.architecture
        ],
    }
    if isinstance(network, DFlash):
        scale = (
            embedding_scale(target) if network.embedding_scale is None else network.embedding_scale
        )
        if network.block_size > 1:
            choices["first_row"] = [1 - network.first_row]
        choices["embedding_scale"] = sorted({1.0, float(embedding_scale(target))} - {scale})
    settled = network.source.config.get(OURS, {})
    return {name: values for name, values in choices.items() if values and name not in settled}


def _search(
    target: Model, network: Network, tokenizer: Tokenizer, choices: Mapping[str, Sequence[object]]
) -> Wiring:
    """Returns the overrides of the drafter's config under which it is accepted most often.

    The search is greedy: it changes one setting at a time, while that clearly helps.

    All hosts use host 0's measurements, so that they take the same steps.
    """

    def trial(*wirings: Wiring) -> Float[np.ndarray, "wirings roots"]:
        networks = [_rewired(network, target, wiring) for wiring in wirings]
        return np.array(agreed_json(acceptance_by_root(target, networks, tokenizer).tolist()))

    wiring: Wiring = {}
    best = trial(wiring)[0]
    first = best.mean()
    if first >= POOR_ACCEPTANCE:
        return wiring
    say(
        f"only {first:.0%} of the drafter's first candidates are accepted; trying other readings of its config, once"
    )
    while others := [
        {**wiring, name: value} for name in choices if name not in wiring for value in choices[name]
    ]:
        results = trial(*others)
        gains = (results - best).mean(1)
        errors = (results - best).std(1, ddof=1) / np.sqrt(len(best))
        is_clear = gains >= np.maximum(_MIN_GAIN, _MIN_STANDARD_ERRORS * errors)
        if not is_clear.any():
            break
        winner = int(np.where(is_clear, gains, 0).argmax())
        wiring = others[winner]
        best = results[winner]
    say(
        f"the best reading has {best.mean():.0%} accepted"
        if wiring
        else "no other reading is clearly better"
    )
    return wiring


def _rewired(network: Network, target: Model, wiring: Wiring) -> Network:
    """Returns the drafter's network with the same weights, and the config overrides in `wiring` applied.

    Its config records them, for `save_drafter`.
    """
    config = with_overrides(network.source.config, **wiring)
    design = design_of(
        with_overrides(config, wiring.get("layers", network.layers)), **shape_of(target)
    )
    names = ("architecture", *(name for name in wiring if name != "rope_theta"))
    source = dataclasses.replace(network.source, config=config)
    return dataclasses.replace(
        network, source=source, **{name: getattr(design, name) for name in names}
    )
