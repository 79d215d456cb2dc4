"""SmolLM3-3B beside `transformers`, and how far rounding its weights moves its distribution.

It needs the torch extra and 16 GB of memory, and holds one model at a time.
"""

import gc

import jax
import numpy as np
import torch
import transformers

import mcsd_jax as mcsd

NAME = "HuggingFaceTB/SmolLM3-3B"
NEW = 48
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]
CASES = [(question, thinking) for question in QUESTIONS for thinking in (True, False)]


def by_transformers() -> tuple[list[list[int]], list[list[int]]]:
    """The prompts and their greedy answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    chats = (([{"role": "user", "content": question}], thinking) for question, thinking in CASES)
    prompts = [
        tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=thinking, return_dict=False
        )
        for chat, thinking in chats
    ]
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return prompts, model.generate(**batch, do_sample=False, max_new_tokens=NEW)[:, -NEW:].tolist()


def distributions(
    model: mcsd.Model, prompts: list[list[int]], answers: list[list[int]]
) -> np.ndarray:
    """At each token of the answers."""
    texts = (
        np.array([prompt + answer[:-1]]) for prompt, answer in zip(prompts, answers, strict=True)
    )
    return np.concatenate([jax.nn.softmax(mcsd.logits(model, text)[0, -NEW:]) for text in texts])


def in_float32(prompts: list[list[int]], answers: list[list[int]]) -> np.ndarray:
    pipe = mcsd.Pipeline.from_pretrained(NAME, dtype="float32")
    encoded = [
        pipe.encode(question, chat_template_kwargs={"enable_thinking": thinking})
        for question, thinking in CASES
    ]
    ours = pipe.generate(
        encoded, temperature=0, max_new_tokens=NEW, lookup=True, batch_size=2, prefix_cache=False
    )
    print("same prompts:", encoded == prompts)
    for case, answer, theirs in zip(CASES, ours, answers, strict=True):
        print(case, "same tokens:", answer.tokens == theirs, repr(answer.text[:60]), flush=True)
    return distributions(pipe.target, prompts, answers)


def main() -> None:
    prompts, answers = by_transformers()
    gc.collect()
    exact = in_float32(prompts, answers)
    gc.collect()
    rounded = distributions(mcsd.load_model(NAME, dtype="bfloat16"), prompts, answers)
    variation = np.abs(exact - rounded).sum(-1) / 2
    same = (exact.argmax(-1) == rounded.argmax(-1)).sum()
    print(
        f"bfloat16: total variation {variation.mean():.4f} (at most {variation.max():.3f}), same top token at {same}"
    )


if __name__ == "__main__":
    main()
