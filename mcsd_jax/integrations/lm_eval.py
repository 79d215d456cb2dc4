"""A model for `lm-eval`. Importing this module registers it as `mcsd`, and running it is `lm-eval`'s own command.

python -m mcsd_jax.integrations.lm_eval --model mcsd --model_args pretrained=NAME,draft=NAME --tasks gsm8k
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from mcsd_jax.engine.request import SETTINGS, Request
from mcsd_jax.models.protocol import backbone
from mcsd_jax.pipeline.pipeline import Pipeline
from mcsd_jax.system.errors import InputError

_DEFAULT_NEW_TOKENS = 256  # This is the default of lm-eval's own models.


@register_model("mcsd")
class McsdLM(TemplateLM):
    """Tokenises, truncates and stops as `lm-eval`'s `hf` model does, so that the two give the same scores.

    Args:
        pretrained: a `Pipeline`, or the name of a target to load with `draft`, `dtype` and `tokenizer`.
        batch_size: the slots for generating; by default as many as suit the device.
        max_length: the most tokens that the model is given; by default its context. Longer texts lose their start.
        add_bos_token: whether to add the tokenizer's special tokens to a text; by default as the tokenizer does.
        seed: fixes the answers of tasks that sample.
        device, max_batch_size: `lm-eval` passes these to every model. JAX chooses the device, so they do nothing.
        plan: how to speculate, as for `Pipeline.generate`, such as `tree="4x2x2"`.
    """

    def __init__(
        self,
        pretrained: Pipeline | str,
        draft: str | None = None,
        *,
        dtype: str = "auto",
        tokenizer: str | None = None,
        batch_size: int | str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        seed: int = 1234,
        device: str | None = None,
        max_batch_size: int | None = None,
        **plan: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Pipeline):
            pretrained = Pipeline.from_pretrained(pretrained, draft, dtype=dtype, tokenizer=tokenizer)
        self.pipe, self.tokenizer, self._add_bos_token = pretrained, pretrained.tokenizer, add_bos_token
        self.max_length = max_length or pretrained.target.context_length
        slots = None if batch_size is None or str(batch_size).startswith("auto") else int(batch_size)
        self._settings = {"batch_size": slots, "seed": seed, **plan}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return backbone(self.pipe.target).source.name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> list[int]:
        if add_special_tokens is None:
            has_first = bool(self.tokenizer.bos_token) and string.startswith(self.tokenizer.bos_token)
            add_special_tokens = self._add_bos_token is not False and not has_first
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[object, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if not requests:
            return []
        # The last token is only predicted, so a text may have one more than `max_length` if the context allows.
        most = min(self.max_length + 1, self.pipe.target.context_length)
        if any(len(ending) >= most for _, _, ending in requests):
            raise InputError(f"an ending has more than the {most - 1} tokens that the model can score")
        contexts = [context[len(ending) - most :] for _, context, ending in requests]
        scores = self.pipe.score(contexts, [ending for _, _, ending in requests], progress=not disable_tqdm)
        results = [(score.total, score.greedy) for score in scores]
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        width = min(self.max_length, self.pipe.target.context_length - 1)
        texts = (self.tok_encode(request.args[0]) for request in requests)
        rolling = (get_rolling_token_windows(text, self.prefix_token_id, width, 1) for text in texts)
        windows = [list(map(make_disjoint_window, each)) for each in rolling]
        pairs = [(None, context, ending) for each in windows for context, ending in each]
        scores = iter(self._loglikelihood_tokens(pairs, disable_tqdm))
        return [sum(next(scores)[0] for _ in each) for each in windows]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        asked = [self._request(*request.args) for request in requests]
        answers = self.pipe.generate(asked, progress=not disable_tqdm, **self._settings) if asked else []
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, answer.text)
        return [answer.text for answer in answers]

    def _request(self, context: str, given: Mapping[str, Any]) -> Request:
        settings = normalize_gen_kwargs(dict(given), _DEFAULT_NEW_TOKENS)
        stop, limit = handle_stop_sequences(settings.pop("until", None), None), settings.pop("max_gen_toks")
        settings.setdefault("temperature", float(settings["do_sample"]))
        del settings["do_sample"]
        if unknown := settings.keys() - set(SETTINGS):
            raise InputError(f"the task asks for {min(unknown)}, which is not a setting of a Request")
        if limit >= self.max_length:
            raise InputError(f"the task asks for {limit} new tokens, and max_length is only {self.max_length}")
        tokens = self.tok_encode(context)[limit - self.max_length :] or [self.prefix_token_id]
        return Request(tokens, max_new_tokens=limit, stop=[each for each in stop if each], chat=False, **settings)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
