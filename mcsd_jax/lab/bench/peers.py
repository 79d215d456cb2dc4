"""`transformers`' own plain and assisted generation, in a process of their own so that our memory is ours alone."""

import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import Stopwatch

PLAIN, ASSISTED = "transformers plain", "transformers assisted"

_DTYPES = ("float32", "bfloat16", "float16")
_loaded: dict[tuple[str, str], Any] = {}  # in the peers' process: models by name and dtype


class Peers:
    """Runs each peer at the dtype that is fastest for it."""

    def __init__(self, models: Mapping[str, Sequence[str]], worker: concurrent.futures.Executor) -> None:
        self._models, self._worker = models, worker
        self.dtypes: dict[str, str] = {}

    @classmethod
    @contextlib.contextmanager
    def start(cls, target: str, draft: str | None, names: Sequence[str]) -> Iterator["Peers"]:
        require_torch()
        if draft is None and ASSISTED in names:
            raise InputError("assisted generation needs a draft model")
        models: dict[str, Any] = {name: (target, draft) if name == ASSISTED else (target,) for name in names}
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            yield cls(models, worker)

    def time_dtypes(self, prompt: Sequence[int], settings: Mapping[str, Any]) -> dict[str, dict[str, float]]:
        """Seconds per peer and dtype for a quarter-size request, which keeps the shares of prefill and decoding."""
        prompt = prompt[-max(len(prompt) // 4, 1) :]
        trial = {**settings, "temperature": 0, "max_new_tokens": max(settings["max_new_tokens"] // 4, 1)}
        seconds: dict[str, dict[str, float]] = {name: {} for name in self._models}
        for dtype in _DTYPES:
            for name, models in self._models.items():
                seconds[name][dtype] = self._worker.submit(_generate, models, dtype, prompt, trial, (), 0).result()[
                    "seconds"
                ]
            self._worker.submit(_unload).result()
        return seconds

    def run(
        self, name: str, prompt: Sequence[int], settings: Mapping[str, Any], eos_ids: Sequence[int], seed: int
    ) -> dict[str, Any]:
        return self._worker.submit(
            _generate, self._models[name], self.dtypes[name], prompt, settings, eos_ids, seed
        ).result()


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError("timing transformers needs PyTorch; install the torch extra, or run `pip install torch`")


def _unload() -> None:
    _loaded.clear()


def _load(name: str, dtype: str) -> Any:
    import torch
    import transformers

    if (name, dtype) not in _loaded:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=False
        )
        model = _loaded[name, dtype] = model.to("cuda" if torch.cuda.is_available() else "cpu")
        with torch.inference_mode():  # reads every weight in, so that no timed call does
            model(torch.zeros((1, 1), dtype=torch.long, device=model.device))
    return _loaded[name, dtype]


def _generate(
    names: Sequence[str],
    dtype: str,
    prompt: Sequence[int],
    settings: Mapping[str, Any],
    eos_ids: Sequence[int],
    seed: int,
) -> dict[str, Any]:
    import torch

    target, *draft = (_load(name, dtype) for name in names)
    options = {name: settings[name] for name in ("max_new_tokens", "repetition_penalty")} | {"do_sample": False}
    if settings["temperature"] > 0:
        options |= {name: settings[name] for name in ("temperature", "top_k", "top_p")}
        options |= {"do_sample": True, "min_p": settings["min_p"] or None}
    options |= {"min_new_tokens": settings.get("min_new_tokens")}
    if bias := settings.get("logit_bias"):
        options["sequence_bias"] = {(int(token),): float(add) for token, add in bias.items()}
    options |= {"eos_token_id": list(eos_ids)} if eos_ids else {"min_new_tokens": settings["max_new_tokens"]}
    calls: list[None] = []
    hook = target.register_forward_hook(lambda *_: calls.append(None))
    tokens = torch.tensor([prompt], device=target.device)
    torch.manual_seed(seed)
    watch = Stopwatch()
    with torch.inference_mode():
        output = target.generate(
            tokens, attention_mask=torch.ones_like(tokens), assistant_model=draft[0] if draft else None, **options
        )
        new_tokens = output[0, len(prompt) :].tolist()
    seconds = watch.seconds()
    hook.remove()
    return {"seconds": seconds, "tokens": len(new_tokens), "rounds": len(calls)}
