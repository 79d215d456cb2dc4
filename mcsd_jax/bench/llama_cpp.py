"""llama.cpp as a peer, through a `llama-server` that the user has started with the same models."""

import json
import time
import urllib.request
from typing import Any

from mcsd_jax.pipeline.job import Job

LLAMA_CPP = "llama.cpp"


def time_llama_cpp(url: str, job: Job, index: int) -> dict[str, Any]:
    """Send one prompt's own tokens and settings, with the server's prompt cache off so that prefill counts."""
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"the address of a llama-server looks like http://127.0.0.1:8080, got {url!r}")
    settings = job.settings(index)
    request = {
        "prompt": job.tokens[index],
        "n_predict": settings["max_new_tokens"],
        "repeat_penalty": settings["repetition_penalty"],
        "seed": job.seed + index,
        "cache_prompt": False,
        **{name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p")},
    }
    began = time.perf_counter()
    try:
        with urllib.request.urlopen(f"{url.rstrip('/')}/completion", json.dumps(request).encode()) as response:
            timings = json.load(response)["timings"]
        seconds, tokens = time.perf_counter() - began, int(timings["predicted_n"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"there is no answer from a llama-server at {url}: {error}") from None
    return {"seconds": seconds, "tokens": tokens, "rounds": tokens - timings.get("draft_n_accepted", 0)}
