"""From logits to the distribution that is sampled."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.arrays import AnyArray, as_array, is_concrete, per_row
from mcsd_jax.core.filters import Filters, Scored, dropped_tokens, passes_within_tolerance
from mcsd_jax.core.logit_bias import Bias
from mcsd_jax.core.processors import Prefix, Processor, Processors
from mcsd_jax.core.ranges import SAMPLING_RANGES
from mcsd_jax.core.subset import Subset, over_all_tokens
from mcsd_jax.system.errors import InputError

# These are the values at which the filters keep every token.
FILTERS_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}

# `as_json` always reports these settings, and any other only if it differs from its default. So adding a setting to
# `Sampling` does not stop a run from resuming from its saved results, whose settings must match.
_ALWAYS_REPORTED = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

Setting = Any  # A number, or an array with one per row. It may be traced.


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample. Each value is one number or one per row, and changing it never recompiles.

    The steps apply in the order of `transformers`: bias, penalties, `processor`, temperature, top-k, top-p, min-p.

    Attributes:
        temperature: 0 is greedy decoding.
        top_k: keep the k likeliest tokens; 0 keeps all. Tokens that tie with the last one stay too.
        top_p: keep the smallest set of likeliest tokens that holds this much probability; 1 keeps all. Of tokens that
            tie, the lowest ids are kept.
        min_p: drop tokens under this share of the likeliest one's probability; 0 keeps all.
        repetition_penalty: shrinks the logits of tokens in the prompt or the answer, as in `transformers`; 1 is off.
        presence_penalty: is subtracted once from the logit of each token that occurs in the answer.
        frequency_penalty: is subtracted from a token's logit once for each time that the token occurs in the answer.
        processor: a pure function from one node's logits and `Prefix` to new logits. The function is static. If it
            is a pytree, such as a `jax.tree_util.Partial`, its arrays are data, and a list gives each row its own.
        logit_bias: maps token ids to what is added to their logits; -inf rules a token out.
        min_new_tokens: end tokens are forbidden until the answer has this many tokens.
    """

    temperature: Setting = 1.0
    top_k: Setting = 0
    top_p: Setting = 1.0
    min_p: Setting = 0.0
    repetition_penalty: Setting = 1.0
    presence_penalty: Setting = 0.0
    frequency_penalty: Setting = 0.0
    processor: Processor | Sequence[Processor] | None = None
    logit_bias: Mapping[int, Setting] | Sequence[Mapping[int, Setting] | None] | Bias | None = None
    min_new_tokens: Setting | None = None

    def for_batch(self, batch: int, name: str = "sampling") -> "Sampling":
        """Returns the same settings with one value per row. Raises if a concrete value is out of range."""
        values: dict[str, Any] = {}
        for field, given in self.numbers().items():
            label = f"{name}.{field}"
            valid = SAMPLING_RANGES[field]
            value = as_array(given, label, np.int32 if valid.is_whole else np.float32)
            if is_concrete(value) and not np.all(valid.holds(np.asarray(value))):
                raise InputError(f"{label} must be {valid}, got {given}")
            values[field] = per_row(value, batch, label)
        if self.logit_bias is not None:
            values["logit_bias"] = Bias.of(self.logit_bias, batch, f"{name}.logit_bias")
        if self.processor is not None:
            values["processor"] = Processors.of(self.processor, f"{name}.processor")
            if (rows := values["processor"].rows) not in (None, batch):
                raise InputError(
                    f"{name}.processor must be one function or one per row ({batch}), got {rows}"
                )
        return dataclasses.replace(self, **values)

    def check_fits(self, vocab_size: int, name: str = "sampling") -> None:
        """Raises if a biased id is outside the vocabulary, or if the processor cannot take a row of such logits.

        Call this, and the methods below, on a `Sampling` that `for_batch` returned.
        """
        bias = self.logit_bias
        if isinstance(bias, Bias) and is_concrete(bias.ids):
            largest = np.max(bias.ids, initial=0)
            if largest >= vocab_size:
                raise InputError(
                    f"{name}.logit_bias has id {largest}, outside the vocabulary (0 to {vocab_size - 1})"
                )
        if self.processor is not None:
            Processors.of(self.processor).check_fits(len(self.temperature), vocab_size)

    def holding_back(self, eos_ids: Int[AnyArray, "ends"]) -> "Sampling":
        """Returns the settings with `min_new_tokens` turned into a bias against the end tokens."""
        if self.min_new_tokens is None:
            return self
        assert isinstance(self.logit_bias, Bias | None)
        bias = Bias.ruling_out(eos_ids, self.min_new_tokens).joined(self.logit_bias)
        return dataclasses.replace(self, logit_bias=bias, min_new_tokens=None)

    def numbers(self) -> dict[str, Setting]:
        """Returns the settings that are numbers, by name."""
        numbers = {field: getattr(self, field) for field in SAMPLING_RANGES}
        if self.min_new_tokens is None:
            del numbers["min_new_tokens"]
        return numbers

    def as_json(self, row: int) -> dict[str, Any]:
        """Returns one row's settings for a report. JSON has no infinity, so a bias of -inf is written as text."""
        settings = {}
        for name, values in self.numbers().items():
            value = round(values[row].item(), 7)
            if name in _ALWAYS_REPORTED or value != getattr(Sampling, name):
                settings[name] = value
        bias = (
            sorted(self.logit_bias.as_dict(row).items())
            if isinstance(self.logit_bias, Bias)
            else []
        )
        if bias:
            settings["logit_bias"] = {
                str(token): round(add, 7) if add > -np.inf else "-inf" for token, add in bias
            }
        return settings

    def as_scalars(self) -> "Sampling":
        """Turns the settings of a one-row batch into Python scalars, so that they can be used with any batch size."""
        processor = (
            None if self.processor is None else Processors.of(self.processor).for_any_batch()
        )
        return dataclasses.replace(
            self, processor=processor, **{name: row.item() for name, row in self.numbers().items()}
        )

    @property
    def valid(self) -> Bool[Array, "batch"]:
        """The rows whose settings are all in range."""
        # `min_new_tokens` is skipped here, since `holding_back` has turned it into entries of `logit_bias`, which is
        # checked below.
        checks = [
            valid.holds(getattr(self, field))
            for field, valid in SAMPLING_RANGES.items()
            if field != "min_new_tokens"
        ]
        if isinstance(self.logit_bias, Bias):
            checks.append(self.logit_bias.valid)
        return jnp.stack(checks).all(0)

    @property
    def greedy(self) -> Bool[Array, "batch"]:
        """The rows at temperature 0, or too near it to divide by."""
        return self.temperature < 1e-30

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        values["processor"] = None if self.processor is None else Processors.of(self.processor)
        return [(jax.tree_util.GetAttrKey(name), value) for name, value in values.items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "Sampling":
        values = {
            field.name: child
            for field, child in zip(dataclasses.fields(cls), children, strict=True)
        }
        if isinstance(processor := values["processor"], Processors) and processor.is_plain:
            values["processor"] = processor.function
        return cls(**values)


def policy_logits(
    logits: Float[Array, "batch nodes vocab"],
    sampling: Sampling,
    prefixes: Callable[[], Prefix],
    *,
    rough: bool = False,
    scored: Scored | None = None,
    subset: Subset | None = None,
    allowed: Bool[Array, "batch nodes whole_vocab"] | None = None,
) -> Float[Array, "batch nodes vocab"]:
    """Returns the logits after bias, penalties, temperature and filters. A token that they drop has -inf.

    Args:
        sampling: has one value per row.
        prefixes: a function that gives the text at each node. It runs only if a step needs the text.
        rough: if true, top-k and top-p take half the time, and also keep tokens that nearly tie with the last one.
        scored: an already sampled token at each node, which is kept if the filters drop it only because of rounding.
        subset: the tokens that `logits` are for, if not all.
        allowed: the tokens that a constraint allows after each node. It applies last before the temperature.
    """

    def with_text(step: Callable[[Array, Prefix], Array], logits: Array) -> Array:
        """Calls `step` with logits over the whole vocabulary, even under a `subset`, and the text at each node."""
        return over_all_tokens(lambda whole: step(whole, prefixes()), logits, subset)

    numbers = dataclasses.replace(sampling, processor=None, logit_bias=None)
    bias = sampling.logit_bias
    penalised = (
        (sampling.repetition_penalty != 1)
        | (sampling.presence_penalty != 0)
        | (sampling.frequency_penalty != 0)
    ).any()

    # The cond is outside the vmaps, where both branches would run. So penalties cost nothing when no row uses them.
    def penalise(logits: Array) -> Array:
        step = functools.partial(jax.vmap(jax.vmap(_penalise, (None, 0, 0))), numbers)
        return jax.lax.cond(penalised, functools.partial(with_text, step), lambda x: x, logits)

    # On a GPU each cond waits for the host. The penalties' cond is nested in the bias's, so that a batch with neither
    # waits only once.
    if isinstance(bias, Bias):
        is_biased_or_penalised = penalised | (bias.until > 0).any()
        logits = jax.lax.cond(
            is_biased_or_penalised,
            lambda x: penalise(with_text(bias.add_to, x)),
            lambda x: x,
            logits,
        )
    else:
        logits = penalise(logits)
    if sampling.processor is not None:
        logits = with_text(Processors.of(sampling.processor).apply, logits)
    if allowed is not None:
        logits = jnp.where(
            allowed if subset is None else allowed[..., subset.ids], logits, -jnp.inf
        )
    temperature = jnp.where(sampling.greedy, 1.0, sampling.temperature)
    filters = Filters(sampling.greedy, temperature, sampling.top_k, sampling.top_p, sampling.min_p)
    filters = jax.tree.map(lambda values: values[:, None, None], filters)
    fixed, fixed_filters = jax.lax.stop_gradient((logits, filters))
    peak = fixed.max(-1, keepdims=True)
    is_dropped = dropped_tokens(fixed, peak, fixed_filters, rough=rough)
    if scored is not None:
        is_scored = jnp.arange(logits.shape[-1]) == scored.tokens[..., None]
        is_dropped &= ~(is_scored & passes_within_tolerance(fixed - peak, fixed_filters, scored))
    return jnp.where(is_dropped, -jnp.inf, (logits - peak) / filters.temperature)


def node_prefixes(
    history: Prefix,
    tokens: Int[Array, "batch all_nodes"],
    positions: Int[Array, "batch all_nodes"],
    ancestors: Bool[Array, "batch nodes all_nodes"],
) -> Prefix:
    """Returns the text at each of some nodes: its row's `history`, continued by the path to that node."""

    def continued(history: Prefix, tokens: Array, positions: Array, path: Array) -> Prefix:
        places = jnp.where(path, positions, len(history.tokens))
        length = jnp.where(path, positions, 0).max() + 1
        return Prefix(
            history.tokens.at[places].set(tokens, mode="drop"), length, history.prompt_length
        )

    return jax.vmap(jax.vmap(continued, (None, None, None, 0)))(
        history, tokens, positions, ancestors
    )


def log_probability(
    logits: Float[Array, "*nodes vocab"], tokens: Int[Array, "*nodes"]
) -> Float[Array, "*nodes"]:
    """Returns the log-softmax of `logits` at `tokens`."""
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def fit_vocabulary(
    logits: Float[Array, "*nodes draft_vocab"], size: int
) -> Float[Array, "*nodes vocab"]:
    """Cuts or pads a draft's logits to the target's vocabulary, since models pad their tables to different sizes."""
    if logits.shape[-1] == size:
        return logits
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(
        logits[..., :size], [(0, 0)] * (logits.ndim - 1) + [(0, missing)], constant_values=-jnp.inf
    )


def _penalise(
    sampling: Sampling, logits: Float[Array, "vocab"], prefix: Prefix
) -> Float[Array, "vocab"]:
    places = jnp.arange(len(prefix.tokens))

    def counts(start: Array | int) -> Array:
        counted = (places >= start) & (places < prefix.length)
        return (
            jnp.zeros_like(logits).at[prefix.tokens].add(counted.astype(logits.dtype), mode="drop")
        )

    shrunk = jnp.where(
        logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty
    )
    answered = counts(prefix.prompt_length)
    penalty = sampling.presence_penalty * (answered > 0) + sampling.frequency_penalty * answered
    return jnp.where(counts(0) > 0, shrunk, logits) - penalty
