"""llama.cpp as a peer, through a `llama-server` that the user has started with the same models."""

import json
import urllib.request
from collections.abc import Sequence

from mcsd_jax.pipeline.job import Job
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.timing import Stopwatch

LLAMA_CPP = "llama.cpp"
LLAMA_CPP_PLAIN = "llama.cpp plain"


def time_llama_cpp(
    urls: Sequence[str],
    temperatures: Sequence[float],
    job: Job,
    indices: Sequence[int],
) -> dict[str, float]:
    """Times a `llama-server`'s answer to one of the job's prompts, with the same token ids and sampling settings.

    `urls` has one server for all of the run's `temperatures`, or one for each. The server's prompt cache is off,
    so that prefill counts.
    """
    [index] = indices
    settings = job.settings(index)
    url = urls[temperatures.index(settings["temperature"]) % len(urls)]
    if not url.startswith(("http://", "https://")):
        raise InputError(
            f"the address of a llama-server looks like http://127.0.0.1:8080, got {url!r}"
        )
    request = {
        "prompt": job.task(index).tokens,
        "n_predict": settings["max_new_tokens"],
        "repeat_penalty": settings["repetition_penalty"],
        "repeat_last_n": len(job.task(index).tokens) + settings["max_new_tokens"],
        "seed": job.seed + index,
        "cache_prompt": False,
        # This is the order of our own filters. By default llama.cpp would apply the temperature last.
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        **{name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p")},
        **{name: settings[name] for name in ("presence_penalty", "frequency_penalty")},
        "stop": list(job.task(index).stop),
        "ignore_eos": not job.task(index).eos_ids,
        # llama.cpp takes `false` for a bias of minus infinity.
        "logit_bias": [
            [int(token), False if add == "-inf" else add]
            for token, add in settings.get("logit_bias", {}).items()
        ],
    }
    watch = Stopwatch()
    try:
        with urllib.request.urlopen(
            f"{url.rstrip('/')}/completion", json.dumps(request).encode()
        ) as response:
            timings = json.load(response)["timings"]
        seconds = watch.seconds()
        tokens = int(timings["predicted_n"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"there is no answer from a llama-server at {url}: {error}") from None
    return {
        "seconds": seconds,
        "tokens": tokens,
        "rounds": tokens - timings.get("draft_n_accepted", 0),
    }
