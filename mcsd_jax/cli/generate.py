"""Answer prompts."""

import argparse
import collections
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mcsd_jax.cli import options, request_flags
from mcsd_jax.system.errors import InputError, InputTypeError, PromptTooLongError
from mcsd_jax.text.request import Group, Request
from mcsd_jax.text.terminal import COLOURS, coloured, note, printable

if TYPE_CHECKING:
    from mcsd_jax.core.prompts import Prompt
    from mcsd_jax.decode.plan import Plan
    from mcsd_jax.engine.answer import Answer
    from mcsd_jax.pipeline.job import Job
    from mcsd_jax.pipeline.pipeline import Pipeline
    from mcsd_jax.text.prompt_files import PromptRow

_WARM_TOKENS = 128  # Larger caches are compiled only if an answer grows into them.
_ENDINGS = {
    "EOS": "ended by the model",
    "STOP": "ended at a stop string",
    "LENGTH": "cut at --max-new-tokens",
    "CONTEXT": "cut at the end of the context",
    "NONFINITE": "cut by logits that were not finite",
    "INVALID": "cut by the limits of the constraint's parser",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="*", help="prompts to answer, before those of --prompts")
    parser.add_argument("--json", action="store_true", help="print one JSON object per prompt")
    parser.add_argument(
        "--out",
        type=options.output_file,
        metavar="FILE",
        help="write JSON Lines there instead, and resume if it has some",
    )
    parser.add_argument(
        "--run-baseline",
        action="store_true",
        help="also time plain decoding, and compare the texts",
    )
    parser.add_argument(
        "--stream", action="store_true", help="show the text as it is made, one prompt at a time"
    )
    parser.add_argument(
        "--colour",
        "--color",
        action="store_true",
        help="stream, and colour each token by where it came from",
    )
    parser.add_argument(
        "--samples", type=options.count(1), metavar="N", help="answers to each prompt; default: 1"
    )
    request_flags.add(parser, *request_flags.names(Group.ANSWER))
    parser.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="prefill every prompt whole, and keep nothing",
    )
    parser.add_argument(
        "--skip-long-prompts",
        action="store_true",
        help="leave out rows that exceed the model's context",
    )
    parser.add_argument(
        "--no-row-settings",
        dest="row_settings",
        action="store_false",
        help="columns such as seed are only data",
    )
    group = parser.add_argument_group("constraints on the text (at most one)")
    request_flags.add(group, *request_flags.names(Group.CONSTRAINT))
    group = parser.add_argument_group("what an answer holds")
    group.add_argument(
        "--logprobs", action="store_true", help="in JSON, each token's log-probability"
    )
    group.add_argument(
        "--keep-columns", action="store_true", help="in JSON, the other columns of the prompt's row"
    )
    request_flags.add(group, *request_flags.names(Group.OUTPUT))
    options.add_models(parser)
    options.add_prompts(parser)
    options.add_decoding(parser)


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.core.prompts import fill, with_system
    from mcsd_jax.system.locks import locked_file

    prompts = [
        with_system(fill((arguments.template or [None])[0], prompt), arguments.system)
        for prompt in arguments.prompt
    ]
    if not all(map(str.strip, arguments.prompt)):
        raise InputError("a prompt is empty")
    rows = options.prompts_of(arguments)
    if not prompts and not rows:
        message = "give a prompt, or a file of them with --prompts"
        if arguments.stop or arguments.choices or arguments.template:
            message += "; --stop, --choices and --template take every word after them, so put the prompt first"
        raise InputError(message)
    arguments.stream |= arguments.colour
    if arguments.stream and arguments.json:
        raise InputError("--stream and --json both write to stdout; choose one")
    if arguments.stream:
        arguments.batch_size = 1
    options.check_decoding(arguments)
    request_settings = request_flags.given(arguments)
    if not arguments.json and arguments.out is None:
        options.note_unused(
            arguments, ("logprobs", "top_logprobs", "keep_columns"), "without --json or --out"
        )
    with locked_file(arguments.out):
        _answer(arguments, prompts, rows, request_settings)


def _answer(
    arguments: argparse.Namespace,
    prompts: "list[Prompt]",
    rows: "list[PromptRow]",
    request_settings: dict[str, Any],
) -> None:
    from tqdm.auto import tqdm

    from mcsd_jax.decode.result import FinishReason
    from mcsd_jax.pipeline import results
    from mcsd_jax.system.hosts import on_first_process

    pipeline = options.pipeline_of(arguments, (), results.stored_settings(arguments.out))
    requests = [Request(prompt) for prompt in prompts]
    columns: list[Mapping[str, Any]] = [{} for _ in prompts]
    for prompt_row in rows:
        request = _request(pipeline, prompt_row, arguments)
        if request is not None:
            requests.append(request)
            columns.append(prompt_row.columns)
    if not requests:
        raise InputError("every prompt is too long for the model's context")
    layout = results.Layout(arguments.logprobs, columns if arguments.keep_columns else None)
    shared = request_settings | options.settings_of(
        arguments, "batch_size", "samples", "prefix_cache"
    )
    settings = shared | options.settings_of(arguments, *options.plan_names(arguments))
    if arguments.out is None:
        job = pipeline.prepare(requests, **settings)
        done = 0
    else:
        job, done = results.resume(arguments.out, pipeline, requests, settings, layout)
        on_first_process(results.keep_rows, arguments.out, done)
    if done == len(job):
        note(f"{arguments.out} already has all {done} answers")
        return

    note(f"{job.plan}; seed {job.seed}")
    job.warm_up(range(done, len(job)), new_tokens=_WARM_TOKENS)
    answers = _streamed(job, done, arguments.colour) if arguments.stream else job.answers(done)
    meter = _Meter()
    quiet = not (arguments.progress and _has_room_for_bar(arguments, job))
    for index, answer in enumerate(
        tqdm(answers, total=len(job), initial=done, disable=quiet), done
    ):
        meter.add([answer])
        # A result row includes a hash of the models' weights, which takes seconds, so it is built only for JSON output.
        row = (
            results.result_row(pipeline, job, index, answer, layout)
            if arguments.out or arguments.json
            else {}
        )
        if arguments.out is not None:
            on_first_process(results.append_row, arguments.out, row)
        if arguments.json:
            print(json.dumps(row), flush=True)
        elif arguments.out is None and not arguments.stream:
            if index > 0:
                print()
            print(printable(answer.text), flush=True)
        if answer.finish_reason is FinishReason.NONFINITE:
            note(
                f"answer {index + 1} ends early: the model's logits were not finite; try --dtype float32"
            )
    note(
        f"\n{meter}\n"
        + ", ".join(f"{count} {_ENDINGS[name]}" for name, count in meter.endings.most_common())
    )

    if arguments.run_baseline:
        note("timing plain decoding of the same prompts")
        pipeline.prefix_cache.clear()
        shared.update(tree="none", draft_forced=False, seed=job.seed)
        baseline = pipeline.prepare(requests, **shared)
        baseline.warm_up(range(done, len(job)), new_tokens=_WARM_TOKENS)
        plain = _Meter()
        plain.add(baseline.answers(done))
        note(f"{plain}\nspeed-up: {meter.speed / plain.speed:.2f}x" if plain.tokens else str(plain))
        note(_comparison(meter.texts, plain.texts, job.plan))
    elif job.cost_estimate.speed_up is not None:
        note(
            f"about {job.cost_estimate.speed_up:.2f}x plain decoding, by the cost model; --run-baseline measures it"
        )


def _comparison(ours: list[list[int]], plain: list[list[int]], plan: "Plan") -> str:
    """Returns a message on whether the answers match those of non-speculative decoding, and if not, why."""
    different = sum(first != second for first, second in zip(ours, plain, strict=True))
    if not different:
        return "the texts are identical to those of plain decoding, token for token"
    cause = (
        "rounding broke a tie otherwise"
        if plan.is_drafter_invariant
        else "only --verifier coupled samples alike"
    )
    return f"{different} of {len(ours)} texts differ from those of plain decoding, since {cause}"


def _request(
    pipeline: "Pipeline", row: "PromptRow", arguments: argparse.Namespace
) -> Request | None:
    """Returns the `Request` for a prompt file's row, or None if `--skip-long-prompts` skips it.

    An error names the row's file and line.
    """

    try:
        chat = Request(
            row.prompt, **options.settings_of(arguments, *options.CHAT) | dict(row.settings)
        )
        pipeline.resolver.encode(row.prompt, pipeline.resolver.chat(chat), "the prompt")
        if row.settings:
            pipeline.resolver.task(
                dataclasses.replace(chat, temperature=chat.temperature or 0, seed=chat.seed or 0)
            )
    except PromptTooLongError as error:
        if not arguments.skip_long_prompts:
            raise InputError(
                f"{row.place}: {error}, or leave such rows out with --skip-long-prompts"
            ) from None
        note(f"mcsd: leaving out {row.place}, which is too long for the model's context")
        return None
    except (InputError, InputTypeError) as error:
        raise InputError(f"{row.place}: {error}") from None
    return Request(row.prompt, **row.settings)


def _has_room_for_bar(arguments: argparse.Namespace, job: "Job") -> bool:
    """Returns whether to show a progress bar. It is needless while answers appear on the terminal."""
    on_terminal = (
        arguments.out is None or arguments.json or arguments.stream
    ) and sys.stdout.isatty()
    return len(job) > job.batch_size and not on_terminal


def _streamed(job: "Job", start: int, colour: bool) -> "Iterator[Answer]":
    from mcsd_jax.pipeline.stream import Stream

    if colour:
        print(
            ", ".join(coloured(name.replace("_", " ").lower(), name) for name in COLOURS),
            file=sys.stderr,
        )
    for index in range(start, len(job)):
        if index > start:
            print()
        stream = Stream(job, index)
        stream.show(colour=colour)
        yield stream.answer


class _Meter:
    """Counts answers' tokens and target forward passes, and the time since the meter was created, to report speed."""

    def __init__(self) -> None:
        from mcsd_jax.system.timing import Stopwatch

        self.watch = Stopwatch()
        self.seconds = 0.0
        self.tokens = 0
        self.rounds = 0
        self.endings: collections.Counter[str] = collections.Counter()
        self.texts: list[list[int]] = []

    def add(self, answers: "Iterable[Answer]") -> None:
        for answer in answers:
            self.tokens += len(answer.tokens)
            self.rounds += int(answer.stats.rounds)
            self.endings[answer.finish_reason.name] += 1
            self.texts.append(answer.tokens)
        self.seconds = self.watch.seconds()

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        per_call = self.tokens / max(self.rounds, 1)
        speed = f"{self.speed:.2f} tokens/s, {per_call:.2f} tokens per call"
        return f"{self.tokens} tokens in {self.seconds:.1f} s: {speed}"
