import json

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import families, logged, tiny
from tests.marks import slowly

CONTEXT = np.random.default_rng(0).integers(16, size=90).tolist()


def expected(model, tokens, start):
    logprobs = np.asarray(jax.nn.log_softmax(mcsd.logits(model, [tokens])))[0]
    return logprobs[np.arange(start - 1, len(tokens) - 1), tokens[start:]]


@pytest.mark.parametrize("kind", ["llama", *slowly("qwen3.5", "mesh")])
def test_scores_are_those_of_a_causal_pass(kind):
    placing = {"mesh": mcsd.make_mesh(data=2, model=2)} if kind == "mesh" else None
    model = (
        families.model(kind, 0, context=600)
        if kind == "qwen3.5"
        else tiny.model(context=600, placing=placing)
    )
    contexts, endings = (
        [CONTEXT, CONTEXT[:1], CONTEXT, CONTEXT],
        [[5, 1, 2], [*CONTEXT[1:], 3, 3, 3], [5, 1, 7], [2, 2, 2]],
    )
    scores = mcsd.Pipeline(model, None, tiny.tokenizer()).score(contexts, endings)
    for context, ending, score in zip(contexts, endings, scores, strict=True):
        np.testing.assert_allclose(
            score.logprobs, expected(model, context + ending, len(context)), atol=1e-4
        )
        assert score.tokens == ending and score.total == pytest.approx(sum(score.logprobs))


def test_a_greedy_answer_is_scored_as_greedy_with_its_own_logprobs(pipeline):
    answer, chat = (
        pipeline.generate("Hello", max_new_tokens=6),
        [{"role": "user", "content": "Hello"}],
    )
    own, other = pipeline.score(chat, [answer.tokens, [*answer.tokens[:-1], answer.tokens[-1] ^ 1]])
    assert (own.greedy, other.greedy) == (True, False) and pipeline.score(
        "Hello", answer.tokens, chat=True
    ) == own
    np.testing.assert_allclose(own.logprobs, answer.logprobs, atol=1e-4)


@pytest.mark.usefixtures("cpu_shapes")
def test_a_shared_context_is_prefilled_once_wherever_it_stands_in_the_list():
    pipeline, context = mcsd.Pipeline(logged.counting(), None, tiny.tokenizer()), CONTEXT * 4
    with logged.calls() as calls:
        scores = pipeline.score(
            [context, [20]] * 6, [[context[-1] + 1 + number] for number in range(12)]
        )
    assert (
        logged.tokens_fed(calls) <= 368 + 11 * 16
        and [score.greedy for score in scores] == [True] + [False] * 11
    )


def test_a_token_that_spans_the_join_belongs_to_the_ending():
    tokenizer, model = tiny.byte_fallback_tokenizer(), tiny.model(vocab=272, layers=1)
    pipeline, whole = mcsd.Pipeline(model, None, tokenizer), tokenizer.encode("鳥 ok鳥")
    score = pipeline.score("鳥 o", "k鳥")
    assert tokenizer.convert_ids_to_tokens(score.tokens) == ["▁ok", "鳥"]
    np.testing.assert_allclose(score.logprobs, expected(model, whole, len(whole) - 2), atol=1e-4)


def test_an_empty_context_is_the_start_of_a_document(pipeline):
    assert pipeline.score("", "Hi") == pipeline.score([pipeline.tokenizer.eos_token_id], "Hi")
    assert pipeline.score([], []) == []


@pytest.mark.parametrize(
    ("contexts", "endings", "cause"),
    [
        ("Hi", "", "not empty"),
        ("Hi", [1.5], "text or token ids"),
        (["a", "b"], ["c", "d", "e"], "each of the 2 contexts"),
        (["a", "b"], ["c", "d" * 600], "text 2 has 601 tokens"),
        ("a", [264], "token id 264"),
    ],
)
def test_bad_input_names_the_cause(pipeline, contexts, endings, cause):
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=cause):
        pipeline.score(contexts, endings)


def test_command_scores_each_ending_of_each_row(mcsd_command, folders, pipeline, tmp_path):
    rows = [{"prompt": "One", "endings": [" a", " b"], "id": 7}, {"prompt": "Two", "ending": "!"}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, _ = mcsd_command(
        "score",
        "--prompts",
        path,
        "--target-model",
        folders[0],
        "--keep-columns",
        "--dtype=float32",
    )
    first, second = map(json.loads, out.splitlines())
    totals = [score.total for score in pipeline.score(["One", "One", "Two"], [" a", " b", "!"])]
    assert [score["total"] for score in first["scores"] + second["scores"]] == pytest.approx(
        totals, abs=1e-4
    )
    assert (status, first["columns"], second["index"]) == (0, {"id": 7}, 1)


@pytest.mark.torch
@pytest.mark.hub
def test_scores_equal_those_of_transformers():
    import torch
    import transformers

    name, pairs = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [("The capital of France is", " Paris."), ("It is wonder", "ful")],
    )
    pairs += [("The capital of France is ", "Paris"), ("The capital of Fra", "nce is Paris")]
    pipeline = mcsd.Pipeline.from_pretrained(name, dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    scores = pipeline.score(*zip(*pairs, strict=True))
    assert [pipeline.tokenizer.decode(score.tokens) for score in scores] == [
        " Paris.",
        " wonderful",
        " Paris",
        " France is Paris",
    ]
    for (context, ending), score in zip(pairs, scores, strict=True):
        tokens = torch.tensor(pipeline.tokenizer.encode(context + ending))
        logprobs = (
            theirs(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        )
        np.testing.assert_allclose(
            score.logprobs, logprobs[-len(score.tokens) :].detach(), atol=2e-4
        )
