"""Serve OpenAI's chat completions, text completions and responses over HTTP."""

import argparse
import gc
import importlib.util
import os
import signal

from mcsd_jax.cli import options, request_flags
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import note

_EXTRA = "prometheus_client", "pydantic", "starlette", "uvicorn"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("serving")
    group.add_argument(
        "--host", default="127.0.0.1", help="default: 127.0.0.1; any but loopback needs --api-key"
    )
    group.add_argument(
        "--port",
        type=options.count(0, 65535),
        default=8000,
        help="default: 8000; 0 takes a free one",
    )
    group.add_argument(
        "--api-key", metavar="KEY", help="default: $MCSD_API_KEY, which other users cannot see"
    )
    group.add_argument(
        "--model-name", metavar="NAME", help="what requests call the model; default: --target-model"
    )
    group.add_argument(
        "--context", type=options.count(2), metavar="N", help="most tokens of a text; default: 4000"
    )
    group.add_argument(
        "--slots", type=options.count(1, 4096), metavar="N", help="answers that are decoded at once"
    )
    group.add_argument(
        "--queue", type=options.count(0), metavar="N", help="answers that may wait; default: 256"
    )
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="prefill every prompt whole",
    )
    group.add_argument(
        "--trust-clients",
        action="store_true",
        help="let every request reuse any part of another's prompt, and draft from its answer",
    )
    request_flags.add(
        group,
        "chat_template_kwargs",
        help="defaults for every chat, such as '{\"enable_thinking\": false}'",
    )
    options.add_models(parser)
    options.add_speculation(parser)


def run(arguments: argparse.Namespace) -> None:
    options.require(arguments, "target_model")
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise InputError("the server needs an extra: pip install 'mcsd-jax[serve]'")
    from mcsd_jax.serve.access import bind

    api_key = os.environ.get("MCSD_API_KEY") if arguments.api_key is None else arguments.api_key
    # The socket is bound first, so that a bad address fails before any model loads.
    with bind(arguments.host, arguments.port, api_key) as listener:
        from mcsd_jax.serve.server import Server

        names = "context", "slots", "queue", "prefix_cache", "trust_clients", "chat_template_kwargs"
        settings = options.settings_of(arguments, *names, *options.plan_names(arguments))
        model = arguments.model_name or arguments.target_model
        pipeline = options.pipeline_of(arguments, ())
        server = Server(pipeline, listener, model=model, api_key=api_key, **settings)

        def when_ready() -> None:
            gc.collect()
            gc.freeze()  # A collection that walked all of JAX's objects would pause every request.
            # SIGTERM now lets running requests finish. During start-up there are none, so it simply ends the process.
            signal.signal(signal.SIGTERM, lambda *_: server.stop())
            note(f"mcsd: serving {model} at {server.url}/v1")

        note(
            f"mcsd: preparing {server.worker.slots} slots for texts of up to {server.context} tokens"
        )
        server.run(when_ready)
