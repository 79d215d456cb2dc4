"""Tiny models. Their weights come from their tensors' names, so none is stored."""

import dataclasses
import itertools
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

import mcsd_jax as mcsd
from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.quantized import Quantized
from mcsd_jax.models.checkpoint_tensors import named_tensors
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import layout
from mcsd_jax.planning.costs import Costs
from mcsd_jax.planning.measure import Measurement

GREEDY = mcsd.Sampling(temperature=0)
CHAT_TEMPLATE = "{% for m in messages %}<start>{{ m.role }}:{{ m.content }}<end>{% endfor %}<start>"
BOS_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role + ':' + m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments | items | list }}{% endfor %}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '' if enable_thinking is not false else 'no thoughts' }}{% endif %}"
)


def tensor(name, shape, seed=0):
    # RandomState's stream is frozen across NumPy releases, which the stored fixtures rely on.
    values = (
        np.random.RandomState(zlib.crc32(name.encode()) ^ seed)
        .standard_normal(shape)
        .astype(np.float32)
    )
    is_scale = len(shape) == 1 and name.endswith(("weight", "scale", "scalar"))
    return 1 + 0.2 * values if is_scale else 0.25 * values


def config(vocab=16, context=64, layers=2, **settings):
    return {
        "model_type": "llama",
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "num_hidden_layers": layers,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "tie_word_embeddings": False,
    } | settings


def params(settings, noise=0.0, seed=0):
    """With `noise`, a perturbed copy: a draft that agrees with its target often, but not always."""
    shapes = {
        piece.name: piece.stored_shape
        for weight in layout(describe(settings)).values()
        for piece in weight.pieces
    }
    return {
        name: tensor(name, shape, seed)
        + noise * (tensor(name, shape, seed + 1) - tensor(name, shape, seed + 2))
        for name, shape in shapes.items()
    }


def model(noise=0.0, seed=0, placing=None, **settings):
    return mcsd.from_params(
        config(**settings), params(config(**settings), noise, seed), **(placing or {})
    )


def pair(**settings):
    return model(**settings), model(noise=0.15, **settings)


def prompts(lengths, vocab=16, width=None):
    """Random rows, padded with ids that no vocabulary has."""
    tokens = np.random.default_rng(0).integers(vocab, size=(len(lengths), width or max(lengths)))
    return np.where(
        np.arange(tokens.shape[1]) < np.array(lengths)[:, None], tokens, 10**6
    ), np.array(lengths)


def greedy_reference(target, tokens, lengths, new):
    """Greedy decoding with no cache and no loop: a whole causal pass for each token."""
    rows = np.arange(len(tokens))
    text = np.pad(
        np.where(np.arange(tokens.shape[1]) < lengths[:, None], tokens, 0), ((0, 0), (0, new))
    )
    for step in range(new):
        logits = np.asarray(mcsd.logits(target, text[:, : target.context_length]))
        text[rows, lengths + step] = logits[rows, lengths + step - 1].argmax(-1)
    return text[rows[:, None], lengths[:, None] + np.arange(new)]


def write_checkpoint(folder, settings, tensors, generation=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    save_file(tensors, folder / "model.safetensors")
    return folder


def tokenizer(reverse=False):
    """One token per byte, then `<start>` and `<end>`."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )


def byte_fallback_tokenizer(template=BOS_TEMPLATE):
    """As Llama 2's: a few pieces, a token per byte for the rest, and a first token that it adds by itself."""
    import tokenizers
    import transformers
    from tokenizers import decoders, normalizers, processors

    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "o",
        "k",
        "ok",
        "▁ok",
        "鳥",
    ]
    merges = [("o", "k"), ("▁", "ok")]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    )
    backend.decoder = decoders.Sequence(list(steps))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "<turn>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def reciting(tokens, tokenizer, size=272):
    """A pipeline whose models follow each of `tokens` with the next. None may repeat."""
    table = np.eye(size)
    for before, after in itertools.pairwise(tokens):
        table[before] = np.eye(size)[after]
    return mcsd.Pipeline(Bigram.of(table), Bigram.of(table), tokenizer)


def write_text_model(folder, noise=0.0, generation=None, reverse=False, **settings):
    settings = config(vocab=264, context=600, layers=1, eos_token_id=257) | settings
    tokenizer(reverse).save_pretrained(
        write_checkpoint(folder, settings, params(settings, noise), generation)
    )
    return folder


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bigram:
    """A model whose logits are a table's row for the last token, so that a test can choose `p` and `q`."""

    table: jax.Array
    context_length = 600
    eos_ids = ()

    @classmethod
    def of(cls, probabilities):
        """From a row per token, or one row for all."""
        size = np.shape(probabilities)[-1]
        with np.errstate(divide="ignore"):
            return cls(
                jnp.asarray(np.log(np.broadcast_to(probabilities, (size, size))), jnp.float32)
            )

    @property
    def vocab_size(self):
        return len(self.table)

    def __call__(self, tokens, positions, mask, cache):
        return self.table[tokens], mcsd.KeyValues.nothing(*tokens.shape)

    def logits(self, hidden):
        return hidden

    def init_cache(self, batch, capacity):
        return mcsd.Cache.empty(layers=1, batch=batch, heads=1, capacity=capacity, head_dim=1)


def measurement(curves=None, **changes):
    """Of a device on which a tree pays at every small batch size."""
    usual = {
        "target": {1: 1.0, 8: 1.1, 16: 1.5, 64: 3.0},
        "draft": {2: 0.16, 64: 0.2},
        "int8 draft": {2: 0.09, 64: 0.1},
    }
    usual |= {"drafter's level": {64: 0.1}, "drafter's round": {64: 0.01}, "sampling": {1: 0.0001}}
    return Measurement(**{"acceptance": 0.75, "costs": Costs(usual | (curves or {})), **changes})


def random_head(draft, seed=0, judges_drawn=False):
    """A head whose predictions are spread over the whole range, and mean nothing."""
    head = mcsd.Head.init(draft, jax.random.key(seed), judges_drawn=judges_drawn)
    joint_readout = jax.tree.map(
        lambda zeros: jnp.asarray(tensor("joint", zeros.shape)), head.joint_readout
    )
    # Its joint layer spreads them.
    readout, bias = (head.readout, -0.25) if judges_drawn else (20 * head.readout, 0.5)
    return dataclasses.replace(
        head, readout=readout, bias=head.bias + bias, joint_readout=joint_readout
    )


def as_floats(model):
    """The model of floats that a quantised one stands for, on one device."""

    def floats(held):
        if isinstance(held, tuple):
            return np.stack([floats(piece) for piece in held])
        held = jax.tree.map(np.asarray, held)
        return held.dequantized() if isinstance(held, Quantized) else held.astype(np.float32)

    weights = {path: jax.device_put(floats(held)) for path, held in model.weights.items()}
    return type(model)(model.architecture, weights, model.source, Placement())


def assert_stands_for(model, tensors, **tolerance):
    found = named_tensors(
        layout(model.architecture), jax.device_get(as_floats(model).weights), np.concatenate
    )
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_allclose(
            found[name], values, **{"rtol": 1e-6, "atol": 1e-7} | tolerance, err_msg=name
        )
