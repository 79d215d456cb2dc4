"""Tiny drafters in each published layout, with the configs and tensor names that their publishers' code writes."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np

import mcsd_jax as mcsd
from mcsd_jax.core.subset import Subset
from mcsd_jax.lab.bench.shapes import drafter_design
from mcsd_jax.loading.drafters import beside
from tests import tiny

FIXTURES = Path(__file__).parent / "fixtures"
TARGET = tiny.config(layers=6)
TEXT = np.random.RandomState(1).randint(16, size=34)
COVERED = np.array([0, 1, 2, 4, 5, 8, 9, 11, 14, 15])
LEVELS = 4


def layouts():
    return json.loads((FIXTURES / "drafter_layouts.json").read_text())


def tensors(shapes, covered=COVERED):
    def make(name, shape):
        if name.endswith("token_ordering"):
            return np.random.RandomState(0).permutation(shape[0])
        if name == "d2t":
            return (
                (covered - np.arange(len(covered)))
                if shape[0] == len(covered)
                else np.zeros(shape, np.int64)
            )
        return (
            np.isin(np.arange(shape[0]), covered)
            if name == "t2d"
            else tiny.tensor(name, shape, seed=7)
        )

    return {name: make(name, tuple(shape)) for name, shape in shapes.items()}


def write(folder, name, settings=None, changed=None):
    """`settings` and `changed` replace parts of the config and of the tensors, and None takes one out."""
    layout = layouts()[name]
    config, stored = (
        layout["config"] | (settings or {}),
        tensors(layout["shapes"]) | (changed or {}),
    )
    return tiny.write_checkpoint(
        folder, *({k: v for k, v in each.items() if v is not None} for each in (config, stored))
    )


def target(**placing):
    return mcsd.from_params(TARGET, tiny.params(TARGET), **placing)


def random(kind, target, **settings):
    """For any tiny target. It covers all but one of its tokens, unless it borrows the target's output layer."""

    design = drafter_design(kind, target.architecture)
    shallow = dataclasses.replace(design.architecture, layers=design.architecture.layers[:2])
    settings |= {"architecture": shallow} | (
        {} if kind == "eagle3" else {"causal": design.causal[:2]}
    )
    if kind == "dflash2":
        settings |= {
            "conv_group_size": 4,
            "selector_rank": 4,
            "selector_top_k": target.vocab_size - 1,
        }
    if design.outputs:
        ids = np.delete(np.arange(target.vocab_size), -2)
        settings |= {"outputs": len(ids), "subset": Subset.of(ids, target.vocab_size)}
    design = beside(
        dataclasses.replace(design, **({"bigram_rank": 4} if kind == "dspark" else {}), **settings),
        target,
    )
    weights = {
        path: design.placement.put(np.asarray(tiny.tensor(path, weight.shape)), *weight.axes)
        for path, weight in design.layout().items()
    }
    return mcsd.TreeDrafter(dataclasses.replace(design, weights=jax.device_put(weights)))
