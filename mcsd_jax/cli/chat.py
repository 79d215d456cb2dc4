"""Hold a conversation in the terminal."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from mcsd_jax.cli import options, request_flags
from mcsd_jax.cli.console import AnswerPrinter, read_messages
from mcsd_jax.system.errors import InputError, PromptTooLongError, one_line
from mcsd_jax.text.request import Group
from mcsd_jax.text.terminal import note

if TYPE_CHECKING:
    from mcsd_jax.core.prompts import Message
    from mcsd_jax.engine.answer import Answer
    from mcsd_jax.pipeline.job import Job

_MAX_NEW_TOKENS = 4096
_WARM_TOKENS = 128  # Larger caches are compiled only if the conversation grows into them.
_HELP = "Ctrl-C stops an answer, and Ctrl-D or /exit leaves. /clear starts again. End a line with \\ to add another."
_CUTS = {
    "LENGTH": "at --max-new-tokens",
    "CONTEXT": "at the end of the context; /clear starts again",
    "NONFINITE": "by logits that were not finite; try --dtype float32",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the conversation")
    group.add_argument("--system", metavar="TEXT", help="the system turn")
    group.add_argument(
        "--template",
        metavar="TEXT",
        help="text with {prompt}, in which each of your messages is put",
    )
    request_flags.add(
        group,
        "max_new_tokens",
        default=_MAX_NEW_TOKENS,
        help=f"in each answer; default: {_MAX_NEW_TOKENS}",
    )
    shared = request_flags.names(Group.ANSWER, Group.COMMON)
    request_flags.add(
        group, "chat_template_kwargs", *(name for name in shared if name != "max_new_tokens")
    )
    group.add_argument(
        "--colour", "--color", action="store_true", help="colour each token by where it came from"
    )
    group.add_argument(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="prefill every turn whole",
    )
    options.add_models(parser)
    options.add_decoding(parser)


def run(arguments: argparse.Namespace) -> None:
    from mcsd_jax.core.prompts import fill

    conversation = _Conversation(_prepare(arguments), arguments.system, colour=arguments.colour)
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        note(_HELP)
    for message in read_messages():
        if message.strip() == "/exit":
            return
        if message.strip() == "/clear":
            conversation.clear()
            continue
        try:
            conversation.answer(fill(arguments.template, message))
        except (KeyboardInterrupt, InputError) as error:
            if (
                not is_interactive
            ):  # Piped input stops here, since its later lines assume that this turn succeeded.
                raise
            if isinstance(error, InputError):
                hint = "; /clear starts again" if isinstance(error, PromptTooLongError) else ""
                note(f"mcsd: {one_line(error)}{hint}")


def _prepare(arguments: argparse.Namespace) -> "Job":
    """Loads the models, then validates the settings and compiles with a sample prompt, so the first turn is quick."""
    from mcsd_jax.core.prompts import fill, with_system
    from mcsd_jax.text.chat import Chat

    options.check_decoding(arguments)
    greeting = with_system(fill(arguments.template, "Hello"), arguments.system)
    pipeline = options.pipeline_of(arguments, ())
    if not Chat(pipeline.tokenizer).applies:
        raise InputError(
            f"{arguments.target_model} has no chat template; use an instruct model, or mcsd generate"
        )
    settings = request_flags.given(arguments)
    settings |= options.settings_of(arguments, "prefix_cache", *options.plan_names(arguments))
    job = pipeline.prepare([greeting], batch_size=1, **settings)
    note(f"{job.plan}; seed {job.seed}")
    job.warm_up(new_tokens=_WARM_TOKENS)
    return job


class _Conversation:
    """A chat's history. Each turn uses the settings of `job`, and one engine reuses the earlier turns' KV cache."""

    def __init__(self, job: "Job", system: str | None, *, colour: bool) -> None:
        self._job = job
        self._engine = job.engine(1)
        self._system = system
        self._colour = colour
        self._messages: list[Message] = []
        self._turns = 0

    def clear(self) -> None:
        self._messages = []

    def answer(self, text: str) -> None:
        """Streams the answer to `text`. If the user interrupts, the partial answer stays in the history."""
        from mcsd_jax.system.timing import Stopwatch
        from mcsd_jax.text.messages import with_thinking

        question = {"role": "user", "content": text}
        watch = Stopwatch()
        id = self._start([*self._messages, question])
        printer = AnswerPrinter(colour=self._colour)
        answer = None
        try:
            while answer is None:
                # Updates are filtered by id, since an earlier, interrupted answer may still report its last one.
                for update in (each for each in self._engine.step() if each.id == id):
                    answer = update.answer
                    printer.show(update)
        finally:
            printer.end()
            answer = answer or self._cancel(id)
            if answer is not None and answer.content:
                reply = with_thinking(
                    {"role": "assistant", "content": answer.content}, answer.thinking
                )
                self._messages += [question, reply]
        assert answer is not None
        note(_summary(answer, watch.seconds()))

    def _start(self, messages: "list[Message]") -> int:
        from mcsd_jax.core.prompts import with_system

        task = self._job.task(0)
        prompt = with_system(messages, self._system)
        tokens = self._job.pipe.resolver.encode(prompt, task.chat, "the conversation")
        # Each turn has its own random key, so that a question which is asked again can get another answer.
        id = self._engine.add_task(
            task._replace(prompt=prompt, tokens=tokens, key_number=self._turns)
        )
        self._turns += 1
        return id

    def _cancel(self, id: int) -> "Answer | None":
        """Cancels a request, and returns its partial answer, or None if the request had just finished."""
        with contextlib.suppress(KeyError):
            answer = self._engine.answer_so_far(id)
            self._engine.cancel(id)
            return answer
        return None


def _summary(answer: "Answer", seconds: float) -> str:
    tokens = len(answer.tokens)
    figures = f"{tokens} tokens in {seconds:.1f} s, {answer.tokens_per_call:.2f} per call"
    cut = _CUTS.get(answer.finish_reason.name)
    parts = [figures, f"{answer.cached_tokens} prompt tokens reused"]
    if cut:
        parts.append(f"cut {cut}")
    return f"[{'; '.join(parts)}]"
