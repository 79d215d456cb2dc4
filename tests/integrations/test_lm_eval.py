import inspect
import json

import pytest

import mcsd_jax as mcsd
from tests import serving, tiny
from tests.loading.test_hub import FIRST, SECOND, hub  # noqa: F401

pytestmark = pytest.mark.torch

ROWS = [
    {"question": f"What follows {word}? ", "choices": ["this", "that one", "é"], "gold": 1}
    for word in ("a", "bc")
]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
    "generate_until": {
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False}
    },
    "loglikelihood_rolling": {},
}


def test_our_model_and_our_server_give_the_results_of_lm_evals_own_model(
    folders, pipeline, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    import mcsd_jax.integrations.lm_eval  # noqa: F401

    def data(**_):
        return datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))

    def results(model, /, **arguments):
        shared = {
            "custom_dataset": data,
            "test_split": "test",
            "doc_to_text": "question",
            "doc_to_target": "question",
        }
        tasks = [shared | {"task": kind, "output_type": kind} | own for kind, own in TASKS.items()]
        options = {
            "task_manager": TaskManager(include_defaults=False),
            "bootstrap_iters": 0,
            "device": "cpu",
        }
        samples = lm_eval.simple_evaluate(model, arguments, tasks, batch_size=2, **options)[
            "samples"
        ]
        choices, texts, rolling = (
            [sample["filtered_resps"] for sample in samples[kind]] for kind in TASKS
        )
        return texts, [float(each) for row in choices for pair in row for each in pair] + [
            row[0] for row in rolling
        ]

    target, draft = map(str, folders)
    texts, numbers = results("hf", pretrained=target, dtype="float32")
    expected = texts, pytest.approx(numbers, abs=1e-3)
    assert results("mcsd", pretrained=target, draft=draft, dtype="float32", tree="2x1") == expected
    with serving.running(pipeline, slots=2, context=200, tree="2x1") as server:
        address = {"base_url": f"{server.url}/v1/completions", "model": "tiny", "tokenizer": target}
        assert results("local-completions", **address) == expected


def both_models(**arguments):
    from lm_eval.models.huggingface import HFLM

    from mcsd_jax.integrations.lm_eval import McsdLM

    return [
        kind(device="cpu", dtype="float32", batch_size=1, **arguments) for kind in (HFLM, McsdLM)
    ]


def request(*arguments):
    from lm_eval.api.instance import Instance

    return Instance("generate_until", {}, arguments, 0)


def score(model, context="Why"):
    return model.loglikelihood([request(context, " not?")], disable_tqdm=True)[0][0]


def write_adapter(folder):
    folder.mkdir()
    settings = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 8,
        "target_modules": ["v_proj"],
        "task_type": "CAUSAL_LM",
    }
    (folder / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": "another/base"})
    )
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    factors = {
        name.format(part): tiny.tensor(part, shape)
        for part, shape in {"A": (2, 16), "B": (8, 2)}.items()
    }
    tiny.save_file(factors, folder / "adapter_model.safetensors")
    return str(folder)


def test_an_adapter_is_scored_on_the_named_base_or_refused(folders, tmp_path):
    base = str(tiny.write_text_model(tmp_path / "base", vocab_size=258))
    adapter = write_adapter(tmp_path / "adapter")
    theirs, ours = both_models(pretrained=base, peft=adapter)
    assert score(ours) == pytest.approx(score(theirs), abs=1e-3)
    assert score(ours) != pytest.approx(score(type(ours)(base, dtype="float32")), abs=0.01)
    with pytest.raises(mcsd.InputError, match="resize the model's 264 embeddings"):
        type(ours)(str(folders[0]), peft=adapter)


def test_a_revision_is_the_one_that_is_scored(hub, tmp_path):  # noqa: F811
    from mcsd_jax.integrations.lm_eval import McsdLM

    for commit in (FIRST, SECOND):
        tiny.tokenizer().save_pretrained(tmp_path / commit)

    def total(name, **arguments):
        return McsdLM(name, dtype="float32", **arguments).pipe.score([1, 2], [3, 4]).total

    assert (
        total("owner/model", revision=SECOND)
        == total(str(tmp_path / SECOND))
        != total("owner/model")
    )


def test_thinking_and_first_tokens_are_treated_as_hf_does(tmp_path):
    folder = tiny.write_text_model(tmp_path / "model", vocab_size=272, eos_token_id=2)
    tiny.byte_fallback_tokenizer().save_pretrained(folder)
    asked = [request("Why", {"until": ["never"], "max_gen_toks": 12, "do_sample": False})]
    chat = [{"role": "user", "content": "Why"}]
    theirs, ours = both_models(pretrained=str(folder), trust_remote_code=True)
    tokens = ours.pipe.generate(ours.tok_encode("Why"), max_new_tokens=12).tokens
    letter = next(
        each for each in theirs.generate_until(asked)[0] if each.isalpha() or each == "\ufffd"
    )
    for arguments in (
        {"think_end_token": str(tokens[3]), "enable_thinking": False, "prefix_token_id": 7},
        {
            "think_end_token": letter,
            "chat_template_args": {"enable_thinking": False},
            "add_bos_token": False,
        },
    ):
        theirs, ours = both_models(pretrained=str(folder), **arguments)
        assert ours.generate_until(asked) == theirs.generate_until(asked)
        assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
        assert "no thoughts" in ours.apply_chat_template(chat)
        assert score(ours, "") == pytest.approx(score(theirs, ""), abs=1e-3)


def test_a_first_token_that_the_tokenizer_lacks_is_added_as_hf_does(tmp_path):
    folder = tiny.write_text_model(tmp_path / "model")
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<start>"
    tokenizer.save_pretrained(folder)
    theirs, ours = both_models(pretrained=str(folder), add_bos_token=True)
    assert [ours.tok_encode(text) for text in ("Hi", "<start>Hi")] == [
        theirs.tok_encode(each) for each in ("Hi", "<start>Hi")
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {"delta": "x"},
        {"load_in_4bit": True},
        {"truncation": True},
        {"enable_thinking": True},
        {"peft": "x"},
        {"verifier": "x"},
    ],
    ids=str,
)
def test_an_argument_that_cannot_be_followed_is_refused_at_once(pipeline, arguments):
    from mcsd_jax.integrations.lm_eval import McsdLM

    with pytest.raises(mcsd.InputError, match=next(iter(arguments))):
        McsdLM(pipeline, **arguments)


def test_every_argument_of_hf_is_known(pipeline):
    from lm_eval.models.huggingface import HFLM

    from mcsd_jax.integrations.lm_eval import McsdLM

    parameters = inspect.signature(HFLM).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    assert score(McsdLM(pipeline, **defaults)) == score(McsdLM(pipeline))
