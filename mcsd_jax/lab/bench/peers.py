"""Times `transformers`' own plain and assisted generation.

They run in a separate process, so that their models do not count towards our peak memory.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import Stopwatch

if TYPE_CHECKING:  # The peers' process imports this module, and should not load JAX.
    from transformers import PreTrainedModel

    from mcsd_jax.pipeline.job import Job

PLAIN = "transformers plain"
ASSISTED = "transformers assisted"

_DTYPES = ("float32", "bfloat16", "float16")
# The subprocess that times `transformers` keeps its loaded models here, by name and dtype.
_loaded: dict[tuple[str, str], "PreTrainedModel"] = {}


@contextlib.contextmanager
def start_peers(
    models: Mapping[str, Any], names: Sequence[str], job: "Job", report: dict[str, Any]
) -> Iterator[dict[str, Callable[["Job", Sequence[int]], dict[str, float]]]]:
    """Starts the process that runs `transformers`, and yields a timing function for each of the `names`.

    Each name is a peer: `transformers`' plain or assisted generation. A peer runs in the dtype that a short trial finds
    fastest for it.

    Args:
        models: what `Pipeline.describe` returns.
        report: stores each dtype's trial time, so that a resumed run chooses the same dtypes.
    """
    require_torch()
    if models["draft"] is None and ASSISTED in names:
        raise InputError("assisted generation needs a draft model")
    paths = {PLAIN: [models["target"]], ASSISTED: [models["target"], models["draft"]]}

    def run(name: str, job: "Job", indices: Sequence[int]) -> dict[str, float]:
        task = job.task(indices[0])
        request = task.tokens, job.settings(), list(task.eos_ids), job.seed + indices[0]
        return worker.submit(_generate, paths[name], report["peer_dtypes"][name], *request).result()

    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        if "peer_trials" not in report:
            report["peer_trials"] = _time_dtypes(worker, {name: paths[name] for name in names}, job)
        report["peer_dtypes"] = {
            name: min(each, key=each.get) for name, each in report["peer_trials"].items()
        }
        yield {name: functools.partial(run, name) for name in names}


def _time_dtypes(
    worker: concurrent.futures.Executor, paths: Mapping[str, Sequence[str]], job: "Job"
) -> dict[str, dict[str, float]]:
    """Returns the seconds of one short answer, for each peer (`transformers`' plain or assisted generation) and each
    dtype. `paths` has each peer's models.
    """
    # To be quick, the trial uses a quarter of the median prompt and a quarter of the answer's length. Cutting both
    # keeps the balance of prefill and decoding.
    by_length = sorted((task.tokens for task in job.tasks), key=len)
    median = by_length[len(by_length) // 2]
    prompt = median[-max(len(median) // 4, 1) :]
    new_tokens = max(job.settings()["max_new_tokens"] // 4, 1)
    settings = job.settings() | {"temperature": 0, "max_new_tokens": new_tokens}
    seconds: dict[str, dict[str, float]] = {name: {} for name in paths}
    for dtype in _DTYPES:
        for name, models in paths.items():
            trial = worker.submit(_generate, models, dtype, prompt, settings, (), 0)
            seconds[name][dtype] = trial.result()["seconds"]
        worker.submit(_unload).result()
    return seconds


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "timing transformers needs PyTorch; install the torch extra, or run `pip install torch`"
        )


def _unload() -> None:
    _loaded.clear()


def _load(name: str, dtype: str) -> "PreTrainedModel":
    import torch
    import transformers

    if (name, dtype) not in _loaded:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=False
        )
        model = _loaded[name, dtype] = model.to("cuda" if torch.cuda.is_available() else "cpu")
        # Weights are mapped lazily from their file. This call loads them all, so that no timed call has to.
        with torch.inference_mode():
            model(torch.zeros((1, 1), dtype=torch.long, device=model.device))
    return _loaded[name, dtype]


def _generate(
    names: Sequence[str],
    dtype: str,
    prompt: Sequence[int],
    settings: Mapping[str, Any],
    eos_ids: Sequence[int],
    seed: int,
) -> dict[str, float]:
    """Times one answer by `transformers`, in the subprocess that `start_peers` started.

    `names` has the target's name, and for assisted generation also the draft model's.
    """
    import torch

    target, *draft = (_load(name, dtype) for name in names)
    options = {name: settings[name] for name in ("max_new_tokens", "repetition_penalty")} | {
        "do_sample": False
    }
    if settings["temperature"] > 0:
        options |= {name: settings[name] for name in ("temperature", "top_k", "top_p")}
        options |= {"do_sample": True, "min_p": settings["min_p"] or None}
    options |= {"min_new_tokens": settings.get("min_new_tokens")}
    if bias := settings.get("logit_bias"):
        options["sequence_bias"] = {(int(token),): float(add) for token, add in bias.items()}
    if eos_ids:
        options["eos_token_id"] = list(eos_ids)
    else:
        options["min_new_tokens"] = settings["max_new_tokens"]
    calls: list[None] = []
    hook = target.register_forward_hook(lambda *_: calls.append(None))
    tokens = torch.tensor([prompt], device=target.device)
    torch.manual_seed(seed)
    watch = Stopwatch()
    with torch.inference_mode():
        output = target.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            assistant_model=draft[0] if draft else None,
            **options,
        )
        new_tokens = output[0, len(prompt) :].tolist()
    seconds = watch.seconds()
    hook.remove()
    return {"seconds": seconds, "tokens": len(new_tokens), "rounds": len(calls)}
