import pytest

from tests import serving

pytestmark = pytest.mark.torch

ROWS = [{"question": f"What follows {word}? ", "choices": ["this", "that one", "é"], "gold": 1} for word in ("a", "bc")]
TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
    "generate_until": {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False}},
    "loglikelihood_rolling": {},
}


def test_our_model_and_our_server_give_the_results_of_lm_evals_own_model(folders, pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    import mcsd_jax.integrations.lm_eval  # noqa: F401

    def data(**_):
        return datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS))

    def results(model, /, **arguments):
        shared = {"custom_dataset": data, "test_split": "test", "doc_to_text": "question", "doc_to_target": "question"}
        tasks = [shared | {"task": kind, "output_type": kind} | own for kind, own in TASKS.items()]
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0, "device": "cpu"}
        samples = lm_eval.simple_evaluate(model, arguments, tasks, batch_size=2, **options)["samples"]
        choices, texts, rolling = ([sample["filtered_resps"] for sample in samples[kind]] for kind in TASKS)
        return texts, [float(each) for row in choices for pair in row for each in pair] + [row[0] for row in rolling]

    target, draft = map(str, folders)
    texts, numbers = results("hf", pretrained=target, dtype="float32")
    expected = texts, pytest.approx(numbers, abs=1e-3)
    assert results("mcsd", pretrained=target, draft=draft, dtype="float32", tree="2x1") == expected
    with serving.running(pipeline, slots=2, context=200, tree="2x1") as server:
        address = {"base_url": f"{server.url}/v1/completions", "model": "tiny", "tokenizer": target}
        assert results("local-completions", **address) == expected
