import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.text import vocabulary
from tests import tiny

MESSAGES = [{"role": "user", "content": "Hello"}]


def test_answer_is_the_targets_greedy_continuation_of_the_chat_template(pipeline):
    answer = pipeline.generate("Hello", max_new_tokens=9)
    prompt = np.array([pipeline.tokenizer.encode("<start>user:Hello<end><start>")])
    assert (
        answer.tokens
        == tiny.greedy_reference(pipeline.target, prompt, np.array([prompt.size]), 9)[0].tolist()
    )
    assert answer.text == pipeline.tokenizer.decode(answer.tokens, skip_special_tokens=True)
    assert (
        answer.finish_reason is mcsd.FinishReason.LENGTH
        and answer.tokens_per_call == 9 / answer.stats.rounds
    )


def test_one_prompt_gives_one_answer_and_a_list_gives_a_list(pipeline):
    answer = pipeline.generate("Hello")
    assert pipeline.generate(MESSAGES).tokens == answer.tokens
    assert [each.tokens for each in pipeline.generate([MESSAGES])] == [answer.tokens]
    assert pipeline.generate("<start>user:Hello<end><start>", chat=False).tokens == answer.tokens
    assert pipeline.generate([]) == []


def test_end_token_is_among_the_tokens_but_not_in_the_text(pipeline):
    tokens = pipeline.generate("Hello").tokens
    end = next(token for token in tokens if token != tokens[0])
    answer = pipeline.generate("Hello", eos_ids=[end])
    assert (answer.tokens, answer.finish_reason) == (
        tokens[: tokens.index(end) + 1],
        mcsd.FinishReason.EOS,
    )
    assert answer.text == pipeline.tokenizer.decode(answer.tokens[:-1], skip_special_tokens=True)


def test_seed_and_plan_repeat_a_run_at_any_batch_size(pipeline):
    prompts = ["Same", "Same", "Same"]
    first = pipeline.generate(prompts, temperature=1, max_new_tokens=16, batch_size=1)
    stored = json.loads(json.dumps(first[0].plan.to_dict()))
    again = pipeline.generate(
        prompts, temperature=1, max_new_tokens=16, batch_size=4, seed=first[0].seed, plan=stored
    )
    assert [answer.tokens for answer in again] == [answer.tokens for answer in first]
    assert len({tuple(answer.tokens) for answer in first}) == 3
    assert pipeline.generate("Same", max_new_tokens=1).seed != first[0].seed


def test_many_lengths_and_temperatures_take_few_compilations(pipeline, compilations):
    for index in range(20):
        answer = pipeline.generate(
            "x" * (1 + 20 * index),
            temperature=index / 10,
            top_p=1 - index / 50,
            max_new_tokens=1 + 5 * index,
            seed=0,
            tree="3",
        )
        assert answer.plan.tree == "3"
    assert compilations.count("jit(_prefill)") <= 1 and compilations.count("jit(_run)") == 1


def test_seed_per_prompt_gives_each_the_answer_that_it_gets_alone(pipeline):
    settings = {"temperature": 1, "max_new_tokens": 16, "batch_size": 1}
    together = pipeline.generate(["One", "Two"], seed=[7, 2**40], **settings)
    assert together == [
        pipeline.generate("One", seed=7, **settings),
        pipeline.generate("Two", seed=2**40, **settings),
    ]


@pytest.mark.slow
def test_samples_differ_and_keep_their_prompts_settings(pipeline):
    greedy, sampled = pipeline.generate(
        ["One", "Two"], samples=3, temperature=[0, 1], seed=0, max_new_tokens=16
    )
    assert [len({tuple(answer.tokens) for answer in each}) for each in (greedy, sampled)] == [1, 3]
    assert [answer.prompt for answer in greedy + sampled] == ["One"] * 3 + ["Two"] * 3
    assert [answer.prompt for answer in pipeline.generate("One", samples=1)] == ["One"]


@pytest.mark.usefixtures("cpu_shapes")
def test_batch_shrinks_to_fit_unless_it_was_asked_for(pipeline, monkeypatch):
    row = 5 * 4 * 32 * 264 + 2 * 512 * 2 * 8 * 4  # 32 nodes, and the caches of both models
    monkeypatch.setattr("mcsd_jax.kernels.hardware.free_memory", lambda device: 4 * row)
    assert pipeline.prepare(["Hi"] * 64).batch_size == 2
    for settings in ({"batch_size": 64}, {"tree": "30x30"}):
        with pytest.raises(ValueError, match="GB free; use a smaller batch, tree"):
            pipeline.prepare(["Hi"] * 64, **settings)


def test_batch_is_counted_against_free_memory_and_a_replicated_cache_in_full(folders, monkeypatch):
    if jax.device_count() < 3:
        pytest.skip("needs 3 devices")
    # The model has 4 heads.
    pipeline = mcsd.Pipeline.from_pretrained(
        folders[0], dtype="float32", mesh=mcsd.make_mesh(model=3)
    )
    token = 2 * 2 * 8 * 4 + 4 * 4 * (32 + 16)  # its keys and values twice, and its activations
    # Each of 3 devices has the whole cache of 8 slots and of a waiting prompt, and a round of 8 tokens.
    needed = 3 * (9 * 2 * 512 * 8 * 4 + 8 * (5 * 4 * 264 + token))
    monkeypatch.setattr("mcsd_jax.kernels.hardware.free_memory", lambda device: None)
    monkeypatch.setattr("mcsd_jax.kernels.hardware.free_host_memory", lambda: needed)
    assert pipeline.prepare(["Hi"] * 8, batch_size=8).batch_size == 8
    monkeypatch.setattr("mcsd_jax.kernels.hardware.free_host_memory", lambda: needed - 3)
    with pytest.raises(ValueError, match="GB free"):
        pipeline.prepare(["Hi"] * 8, batch_size=8)


def test_named_tree_gets_the_coupled_rule_and_nothing_else(pipeline):
    assert pipeline.prepare(["Hello"], tree=(4, 2, 2)).plan == mcsd.Plan(
        tree="4x2x2", verifier="coupled"
    )
    assert pipeline.prepare(["Hello"], tree="dynamic").plan == mcsd.Plan(
        tree="dynamic", verifier="coupled"
    )
    assert mcsd.Pipeline(pipeline.target).prepare(["Hello"]).plan == mcsd.Plan(verifier="coupled")
    assert pipeline.prepare(["Hello"], tree="none").plan == mcsd.Plan(verifier="coupled")


def test_different_tokenizers_name_both_models_and_a_token(folders, tmp_path):
    other = tiny.write_text_model(tmp_path / "other", reverse=True)
    with pytest.raises(
        ValueError, match=r"target and .*other have different tokenizers: id 0 is '!'"
    ):
        mcsd.Pipeline.from_pretrained(folders[0], other)
    with pytest.raises(ValueError, match="different tokenizers"):
        mcsd.Pipeline(mcsd.load_model(folders[0]), mcsd.load_model(other), tiny.tokenizer())


def test_chat_model_may_add_tokens_to_its_drafts():
    chat = tiny.tokenizer()
    chat.add_special_tokens({"pad_token": "<tool>"})
    assert vocabulary.check_same_vocabulary(chat, tiny.tokenizer(), "chat", "base") is None


def test_added_token_may_take_a_reserved_ones_place():
    import tokenizers
    import transformers

    def made(third, added):
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({"a": 0, "b": 1, third: 2, "c": 3}, [])
        )
        backend.add_special_tokens(added)
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)

    for pair in itertools.permutations([made("<think>", ["<think>"]), made("<unused0>", [])]):
        assert vocabulary.check_same_vocabulary(*pair, "first", "second") is None
    with pytest.raises(ValueError, match="id 2 is 'd'"):
        vocabulary.check_same_vocabulary(made("d", []), made("<unused0>", []), "first", "second")


def test_model_without_a_tokenizer_asks_for_one(tmp_path):
    with pytest.raises(ValueError, match="tokenizer="):
        mcsd.Pipeline.from_pretrained(
            tiny.write_checkpoint(tmp_path, tiny.config(), tiny.params(tiny.config()))
        )


@pytest.mark.parametrize(
    ("prompts", "settings", "cause"),
    [
        (["Fine", " "], {}, "prompt 2: the prompt is empty"),
        ("x" * 700, {}, "context holds 1 to 600"),
        ("\ud800", {}, "not valid Unicode"),
        ([3.5], {}, "must be a string"),
        (b"Hi", {}, "must be a string"),
        ({"first": "Hi"}, {}, "must be a string"),
        ([3, -1], {}, "token id -1"),
        ("Hi", {"samples": 10**10}, "limit"),
        ("Hi", {"tree": "chain:1000000000"}, "limit"),
        ("Hi", {"top_logprobs": 10**6}, "limit"),
        ("Hi", {"logit_bias": {264: 1.0}}, "outside the vocabulary"),
        ("Hi", {"stop": 3}, "stop must be strings"),
        ("Hi", {"tools": [{}], "chat": False}, "tools needs a chat template"),
        (MESSAGES, {"chat": False}, "chat template"),
        ("Hi", {"temperature": -1}, "temperature"),
        ("Hi", {"temprature": 1}, "no setting 'temprature'"),
        ("Hi", {"max_new_tokens": 0}, "max_new_tokens"),
        ("Hi", {"batch_size": 10**6}, "limit"),
        ("Hi", {"seed": [1, 2]}, "one per prompt"),
        ("Hi", {"samples": 0}, "samples"),
        ("Hi", {"plan": {"version": 2}}, "upgrade"),
        ("Hi", {"plan": mcsd.Plan(tree="2", use_head=True)}, "head="),
    ],
)
def test_bad_input_names_the_cause(pipeline, prompts, settings, cause):
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=cause):
        pipeline.generate(prompts, **settings)


def test_head_fits_its_architecture_and_tokenizer_at_any_dtype_and_refuses_others(
    folders, pipeline
):
    head = tiny.random_head(pipeline.draft)
    record = dataclasses.replace(
        head.record, tokenizer=vocabulary.vocabulary_digest(pipeline.tokenizer)
    )
    head = dataclasses.replace(head, record=record)
    assert (
        mcsd.Pipeline.from_pretrained(*folders, dtype="bfloat16", head=head)
        .prepare(["Hi"])
        .plan.use_head
    )
    with pytest.raises(ValueError, match="layers 1, but this draft has 2"):
        mcsd.Pipeline(pipeline.target, tiny.model(vocab=264), head=head)
    with pytest.raises(ValueError, match="another tokenizer"):
        mcsd.Pipeline(
            pipeline.target,
            tiny.model(vocab=264, layers=1),
            tiny.tokenizer(reverse=True),
            head=head,
        )


def test_head_still_fits_its_gguf_draft_if_a_release_lists_that_files_tokens_otherwise(pipeline):
    draft = pipeline.draft
    source = dataclasses.replace(draft.source, name="owner/draft-GGUF:Q8_0", location=None)
    head = tiny.random_head(draft)
    head = dataclasses.replace(
        head, record=dataclasses.replace(head.record, tokenizer="earlier", draft=source.name)
    )
    renamed = type(draft)(draft.architecture, draft.weights, source, draft.placement)
    assert mcsd.Pipeline(pipeline.target, renamed, head=head).head is head
