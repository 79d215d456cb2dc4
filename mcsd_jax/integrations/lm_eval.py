"""A model for `lm-eval`. Importing this module registers it as `mcsd`, and running it is `lm-eval`'s own command.

python -m mcsd_jax.integrations.lm_eval --model mcsd --model_args pretrained=NAME,draft=NAME --tasks gsm8k
"""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mcsd_jax.engine.answer import Answer
from mcsd_jax.integrations.lm_eval_arguments import load_pipeline, speculation_settings
from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.models.protocol import backbone
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.request import SETTINGS, Request

_DEFAULT_NEW_TOKENS = 256  # This is the default of lm-eval's own models.


@register_model("mcsd")
class McsdLM(TemplateLM):
    """Tokenises, truncates and stops as `lm-eval`'s `hf` model does, so that the two give the same scores.

    Each argument of the `hf` model either has the same effect here, or is refused before anything is scored.

    Args:
        pretrained: a `Pipeline`, or the name of a target to load with `draft`, `dtype`, `tokenizer`, `revision` and
            the LoRA adapter `peft`.
        batch_size: how many prompts are generated at once; by default as many as suit the device.
        max_length: the most tokens that the model is given; by default its context. Longer texts lose their start.
        add_bos_token: whether a text begins with the BOS token; by default as the tokenizer does.
        prefix_token_id: the token that is used in place of an empty context.
        enable_thinking, chat_template_args: variables for the chat template.
        think_end_token: a text or a token's id. Only what follows its last occurrence counts as the answer.
        seed: fixes the answers of tasks that sample.
        others: how to speculate, as for `Pipeline.generate`, such as `tree="4x2x2"`.
    """

    def __init__(
        self,
        pretrained: Pipeline | str,
        draft: str | None = None,
        *,
        dtype: str = "auto",
        tokenizer: Tokenizer | str | None = None,
        revision: str | int | None = None,
        peft: str | None = None,
        trust_remote_code: bool = False,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        seed: int = 1234,
        **others: Any,
    ) -> None:
        super().__init__()
        speculation = speculation_settings(others)
        if enable_thinking and think_end_token is None:
            raise InputError(
                "enable_thinking needs think_end_token, such as </think>, to find where an answer starts"
            )
        # `lm-eval` parses an argument that is all digits as a number, even if it is a commit hash.
        revision = None if revision in (None, "main") else str(revision)
        loading: dict[str, Any] = {
            "draft": draft,
            "tokenizer": tokenizer,
            "revision": revision,
            "peft": peft,
        }
        if isinstance(pretrained, Pipeline):
            given = [name for name, value in loading.items() if value is not None]
            if dtype != "auto":
                given.append("dtype")
            if given:
                raise InputError(
                    f"{given[0]} says what to load, and the Pipeline is loaded already; leave it out"
                )
            self.pipe = pretrained
        else:
            self.pipe = load_pipeline(
                pretrained, dtype=dtype, trust_remote_code=trust_remote_code, **loading
            )
        self.tokenizer = self.pipe.tokenizer
        self.max_length = max_length or self.pipe.target.context_length
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._template_variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_variables["enable_thinking"] = enable_thinking
        is_id = isinstance(think_end_token, str) and think_end_token.isdigit()
        self._think_end = int(think_end_token or 0) if is_id else think_end_token
        slots = (
            None if batch_size is None or str(batch_size).startswith("auto") else int(batch_size)
        )
        self._settings = {"batch_size": slots, "seed": seed, **speculation}
        # The speculation settings are checked now, so that bad ones fail at once, and not after all the log-likelihood
        # tasks have run.
        if speculation:
            self.pipe.prepare([0], max_new_tokens=1, temperature=0, **self._settings)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        if self._prefix_token_id is not None:
            return self._prefix_token_id
        return (
            self.eot_token_id
            if self.tokenizer.bos_token_id is None
            else self.tokenizer.bos_token_id
        )

    @property
    def tokenizer_name(self) -> str:
        return backbone(self.pipe.target).source.name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        render = functools.partial(
            self.tokenizer.apply_chat_template,
            tokenize=False,
            **options,
            **self._template_variables,
        )
        try:
            return render(chat_history)
        # Like `lm-eval`'s `hf` model, we assume that a template which raises does not allow system messages.
        except jinja2.TemplateError:
            warnings.warn(
                "the chat template refuses these messages, so system messages are left out",
                stacklevel=2,
            )
            return render([message for message in chat_history if message["role"] != "system"])

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        if add_special_tokens is None:
            return self._encode_after(self.tokenizer.decode(self.prefix_token_id), string)
        return self._encode(string, add_special_tokens)

    def _encode_after(self, first: str | None, text: str) -> list[int]:
        """Tokenises `text`, adding special tokens unless it already begins with `first`, the BOS token's text."""
        has_first = first is not None and text.startswith(first)
        return self._encode(text, self._add_bos_token is not False and not has_first)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        bos = self.tokenizer.bos_token_id
        lacks_bos = (
            self._add_bos_token and add_special_tokens and bos is not None and tokens[:1] != [bos]
        )
        return [bos, *tokens] if lacks_bos else tokens

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if not requests:
            return []
        # The last token is only predicted and never fed to the model, so a text may exceed `max_length` by one, if the
        # model's context length allows.
        max_tokens = min(self.max_length + 1, self.pipe.target.context_length)
        if any(len(ending) >= max_tokens for _, _, ending in requests):
            raise InputError(
                f"an ending has more than the {max_tokens - 1} tokens that the model can score"
            )
        contexts = [context[len(ending) - max_tokens :] for _, context, ending in requests]
        scores = self.pipe.score(
            contexts, [ending for _, _, ending in requests], progress=not disable_tqdm
        )
        results = [(score.total, score.greedy) for score in scores]
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        width = min(self.max_length, self.pipe.target.context_length - 1)
        texts = (self.tok_encode(request.args[0]) for request in requests)
        rolling = (
            get_rolling_token_windows(text, self.prefix_token_id, width, 1) for text in texts
        )
        windows = [list(map(make_disjoint_window, each)) for each in rolling]
        pairs = [(None, context, ending) for each in windows for context, ending in each]
        scores = iter(self._loglikelihood_tokens(pairs, disable_tqdm))
        return [sum(next(scores)[0] for _ in each) for each in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = [self._request(*request.args) for request in requests]
        answers = (
            self.pipe.generate(asked, progress=not disable_tqdm, **self._settings) if asked else []
        )
        texts = [
            self._without_thinking(answer, each.stop)
            for answer, each in zip(answers, asked, strict=True)
        ]
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _without_thinking(self, answer: Answer, stop: str | Sequence[str] | None) -> str:
        """Returns the answer's text after `think_end_token`.

        As with `lm-eval`'s `hf` model, a stop string inside the thinking still ends the answer.
        """
        if self._think_end is None:
            return answer.text
        if isinstance(self._think_end, str):
            text = self.tokenizer.decode(answer.tokens, skip_special_tokens=True)
            return postprocess_generated_text(text, stop, self._think_end)
        end = max(
            (place + 1 for place, token in enumerate(answer.tokens) if token == self._think_end),
            default=0,
        )
        text = self.tokenizer.decode(answer.tokens[end:], skip_special_tokens=True)
        return postprocess_generated_text(text.lstrip(), stop, None)

    def _request(self, context: str, given: Mapping[str, Any]) -> Request:
        settings = normalize_gen_kwargs(dict(given), _DEFAULT_NEW_TOKENS)
        stop = handle_stop_sequences(settings.pop("until", None), None)
        limit = settings.pop("max_gen_toks")
        settings.setdefault("temperature", float(settings["do_sample"]))
        del settings["do_sample"]
        if unknown := settings.keys() - set(SETTINGS):
            raise InputError(
                f"the task asks for {min(unknown)}, which is not a setting of a Request"
            )
        if limit >= self.max_length:
            raise InputError(
                f"the task asks for {limit} new tokens, and max_length is only {self.max_length}"
            )
        tokens = self._encode_after(self.tokenizer.bos_token, context)
        # A long prompt loses its start, to leave room for the answer.
        tokens = tokens[limit - self.max_length :] or [self.prefix_token_id]
        return Request(
            tokens,
            max_new_tokens=limit,
            stop=[each for each in stop if each],
            chat=False,
            **settings,
        )


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
