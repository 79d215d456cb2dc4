"""Compiles our programs for a GPU on a machine that has none, with XLA's real GPU compiler and with no weights.

It needs JAX's CUDA plug-in, and `ptxas` and `libdevice`. `make gpu` installs those.
"""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from jaxtyping import PyTree

from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.sharding import Placement
from mcsd_jax.decode import slots
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import Plan
from mcsd_jax.decode.state import State
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.engine import batch, prefiller
from mcsd_jax.engine.footprint import Counter, Footprint
from mcsd_jax.kernels.cached_jit import CachedJit
from mcsd_jax.kernels.hardware import Device
from mcsd_jax.kernels.options import compiler_options
from mcsd_jax.kernels.platforms import ACCELERATOR
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.kernels.rounding import rounded
from mcsd_jax.kernels.signatures import Signature
from mcsd_jax.lab.bench.prediction import GPUS
from mcsd_jax.lab.bench.shapes import SHAPES
from mcsd_jax.loading.drafter_configs import design_of
from mcsd_jax.loading.weights import abstract_weights
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import layout
from mcsd_jax.models.prefill import Caches
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.models.shrink import takes_rounding
from mcsd_jax.models.source import Source
from mcsd_jax.models.transformer import Transformer

_THREADS_PER_CORE = {75: 1024, 89: 1536}  # Other compute capabilities have 2,048.


@dataclasses.dataclass(frozen=True)
class Machine:
    """An imagined machine with `count` GPUs of the type `gpu`, a key of `GPUS`.

    Several GPUs form a mesh for tensor parallelism.
    """

    gpu: str
    count: int = 1

    @functools.cached_property
    def devices(self) -> list[Device]:
        jax.devices()  # This loads the plug-in.
        return topologies.get_topology_desc(
            platform="cuda", target_config=_description(self.gpu), topology=f"1x1x{self.count}"
        ).devices

    @functools.cached_property
    def placement(self) -> Placement:
        if self.count == 1:
            return Placement()
        return Placement.on(
            Mesh(np.array([self.devices]), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
        )

    @property
    def dtype(self) -> str:
        return "bfloat16" if GPUS[self.gpu].capability >= 80 else "float16"

    def holding(self, arrays: PyTree) -> PyTree:
        """Returns abstract arrays with the shapes of `arrays`, placed on this machine's devices.

        An array with no named sharding is replicated.
        """
        mesh = self.placement.mesh
        default = (
            SingleDeviceSharding(self.devices[0])
            if mesh is None
            else NamedSharding(mesh, PartitionSpec())
        )

        def placed(array: object) -> jax.ShapeDtypeStruct:
            own = getattr(array, "sharding", None)
            sharding = default
            if mesh is not None and isinstance(own, NamedSharding):
                sharding = NamedSharding(mesh, own.spec)
            shape = jax.typeof(array)
            return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)

        return jax.tree.map(placed, arrays)

    def compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        # CUB's radix sort is turned off, since compiling it asks a real device for the size of its scratch memory.
        options = {"xla_gpu_enable_cub_radix_sort": False}
        return lowered.compile(
            options | {"xla_gpu_cuda_data_dir": os.environ.get("CUDA_HOME", "/usr/local/cuda")}
        )

    def compile_program(
        self, program: CachedJit, models: PyTree, *arguments: PyTree, **static: object
    ) -> jax.stages.Compiled:
        """Compiles one of the engine's programs for these imagined GPUs, with the buffer donation and the compiler
        options that the engine would use.
        """
        models = self.holding(models)
        leaves, structure = jax.tree.flatten(models)
        options = tuple(compiler_options(models).items())
        signature = dataclasses.replace(Signature.of(leaves, structure), compiler_options=options)
        return self.compile(program.lower(signature, leaves, *self.holding(arguments), **static))


def llama_with_dflash(
    machine: Machine, *, shape: str = "llama-3-8b", layers: int = 32, bits: int = 16
) -> tuple[Transformer, TreeDrafter]:
    """Returns a Llama model with that many `layers`, and a DFlash drafter of five layers in 16 bits.

    Their weights are abstract: they have shapes and dtypes, and take no memory.
    """
    config = SHAPES[shape] | {
        "num_hidden_layers": layers,
        "max_position_embeddings": 131072,
        "head_dim": SHAPES[shape]["hidden_size"] // SHAPES[shape]["num_attention_heads"],
    }
    architecture = describe(config)
    placement = machine.placement.dividing(architecture.divisible_axes)
    weights: dict[str, Any] = abstract_weights(layout(architecture), machine.dtype, placement)
    for path, weight in weights.items():
        if bits < 16 and takes_rounding(path, weight.ndim, bits):
            weights[path] = jax.eval_shape(
                lambda floats: rounded(floats, bits=bits).as_int4(), weight
            )
    reads = {
        "mask_token_id": 0,
        "target_layer_ids": np.linspace(0, layers - 2, 5).astype(int).tolist(),
    }
    own = {
        "model_type": "qwen3",
        "num_hidden_layers": 5,
        "intermediate_size": 12288,
        "block_size": 16,
    }
    design = design_of(config | own | {"dflash_config": reads}, **architecture.shape).placed(
        machine.placement
    )
    drafter = dataclasses.replace(
        design, weights=abstract_weights(design.layout(), machine.dtype, design.placement)
    )
    return machine.holding(
        (Transformer(architecture, weights, Source(config), placement), TreeDrafter(drafter))
    )


def engine_state(decoder: Decoder, *, batch_size: int, capacity: int) -> State:
    """Returns the abstract state of an engine's batch.

    Its arrays of logit biases and of end tokens have the smallest sizes that the engine pads them to: 512 and 16.
    """
    sampling = Sampling(temperature=0.7, logit_bias=dict.fromkeys(range(512), 1.0))
    prompt = np.zeros((1, capacity), np.int32)
    row = make_rows(
        decoder, prompt, key=jax.random.key(0)[None], sampling=sampling, eos_ids=range(16)
    )
    state = jax.eval_shape(
        lambda decoder, row: slots.empty(decoder, row, batch_size, capacity), decoder, row
    )
    heads = placement_of(decoder.target).sharding("batch", "heads")

    def with_sharding(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return array.update(sharding=heads) if array.ndim == 4 else array

    return state.with_caches(jax.tree.map(with_sharding, state.caches))


def engine_loop(
    machine: Machine,
    model: Transformer,
    drafter: TreeDrafter,
    plan: Plan,
    *,
    batch_size: int,
    capacity: int,
) -> jax.stages.Compiled:
    """Compiles the loop that an engine runs at each step."""
    decoder = make_decoder(model, drafter, plan, max_new_tokens=128, top_logprobs=20)
    state = engine_state(decoder, batch_size=batch_size, capacity=capacity)
    controls = np.zeros(batch_size, bool), np.int32(1), np.int32(1), np.zeros(2, jnp.float32)
    return machine.compile_program(batch._run, decoder, state, *controls)


def engine_prefill(
    machine: Machine, model: Transformer, drafter: TreeDrafter, *, capacity: int
) -> jax.stages.Compiled:
    """Compiles the prefill of one prompt."""
    models = prefiller._Models(model, drafter.state_owner)
    caches = jax.eval_shape(lambda: Caches.blank(*models, 1, capacity))
    prompt = np.zeros((1, capacity), np.int32), np.zeros(1, np.int32)
    return machine.compile_program(
        prefiller._prefill, models, [caches], *prompt, chunk=ACCELERATOR.prefill_chunk(1)
    )


def planned_bytes(program: jax.stages.Compiled) -> int:
    """Returns all the memory that XLA plans for a program on each device, with its arguments."""
    plan = program.memory_analysis()
    assert plan is not None
    return (
        plan.argument_size_in_bytes
        + plan.output_size_in_bytes
        - plan.alias_size_in_bytes
        + plan.temp_size_in_bytes
    )


def counted(
    model: Transformer, drafter: TreeDrafter, plan: Plan, *, batch_size: int, capacity: int
) -> tuple[int, Footprint]:
    """Returns our own estimate of one device's memory: the bytes of the weights that the plan uses, and the footprint
    of everything else.

    `planned_bytes` gives XLA's figure to compare with.
    """
    decoder = make_decoder(model, drafter, plan, max_new_tokens=128)
    weights = bytes_of((model, drafter if plan.tree else None))
    return weights, Counter.of(decoder, ACCELERATOR).footprint(batch_size, capacity)


def _description(name: str) -> str:
    """Returns the device description that lets XLA compile for one of the `GPUS` without having that GPU.

    It must name the driver's and the runtime's versions, or XLA leaves cuBLAS calls out of CUDA graphs.
    """
    gpu = GPUS[name]
    major, minor = divmod(gpu.capability, 10)
    extension = "ACCELERATED_FEATURES" if major == 9 else "NONE"
    fields = {
        "name": f'"{gpu.name}"',
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} feature_extension: {extension} }}",
        "core_count": gpu.cores,
        "fpus_per_core": gpu.float32_units,
        "clock_rate_ghz": gpu.gigahertz,
        "device_memory_size": int(gpu.memory_bytes),
        "memory_bandwidth": int(gpu.bytes_per_second),
        "l2_cache_size": gpu.l2_mebibytes << 20,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": _THREADS_PER_CORE.get(gpu.capability, 2048),
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": gpu.shared_kibibytes << 10,
        "shared_memory_per_core": (gpu.shared_kibibytes + (major > 7)) << 10,
        "registers_per_block_limit": 65536,
        "registers_per_core_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "compile_time_toolkit_version": '"13.0.0"',
        "dnn_version": '"9.12.0"',
        "cub_version": '"3.1.2"',
    }
    device = " ".join(f"{field}: {value}" for field, value in fields.items())
    libraries = 'platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 }'
    return f'gpu_device_info {{ {device} }} {libraries} device_description_str: "{gpu.name}"'
