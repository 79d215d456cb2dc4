import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.lab.corpus import files
from mcsd_jax.lab.corpus.answering import answers_to, training_corpus
from mcsd_jax.lab.corpus.identity import processor_identity
from mcsd_jax.lab.corpus.states import unpacked
from mcsd_jax.lab.corpus.stored import Corpus

pytestmark = pytest.mark.slow

PROMPTS = [f"Prompt {number}" + "!" * (number % 5) for number in range(10)]
SIZES = {"seed": 0, "max_new_tokens": 24, "progress": False}
FIRST_RELEASE = Path(__file__).parents[2] / "release" / "0b72b9b"


def texts(pipeline, work, prompts=PROMPTS, **settings):
    with training_corpus(pipeline, prompts, work, **SIZES | settings) as corpus:
        return [text.tokens[text.start :].tolist() for text in map(corpus.text, range(corpus.size))]


def edited(folder, copy, name, **changes):
    shutil.copytree(folder, copy)
    settings = json.loads((copy / name).read_text()) if (copy / name).exists() else {}
    (copy / name).write_text(json.dumps(settings | changes))
    return copy


def test_texts_depend_on_neither_the_batch_size_nor_a_restart_and_half_are_greedy(
    pipeline, tmp_path, monkeypatch
):
    whole = texts(pipeline, tmp_path / "whole", batch_size=8)
    greedy = pipeline.generate(PROMPTS, max_new_tokens=24, temperature=0, tree="none", batch_size=8)
    assert sum(ours == theirs.tokens for ours, theirs in zip(whole, greedy, strict=True)) == 5
    assert (
        texts(pipeline, tmp_path / "other", batch_size=2)
        == whole
        != texts(pipeline, tmp_path / "seed", seed=1)
    )
    for index in (2, 7, 9):
        files.file_of(tmp_path / "other" / "answers", files.TEXTS, index).unlink()
    added, add = [], Corpus.add
    monkeypatch.setattr(
        Corpus, "add", lambda self, index, text: added.append(index) or add(self, index, text)
    )
    assert (texts(pipeline, tmp_path / "other", batch_size=8), added) == (whole, [2, 7, 9])


def test_answers_are_made_in_as_many_slots_as_fit(pipeline, tmp_path, monkeypatch):
    sizes = []

    def stop(job, start):
        sizes.append(job.batch_size)
        raise KeyboardInterrupt

    monkeypatch.setattr("mcsd_jax.pipeline.job.Job.answers", stop)
    for free in (2**30, 2**18):
        monkeypatch.setattr("mcsd_jax.kernels.hardware.free_memory", lambda device, free=free: free)
        with pytest.raises(KeyboardInterrupt):
            texts(pipeline, tmp_path)
    assert sizes[0] == 16 > sizes[1]


def test_one_pass_of_the_target_gives_a_texts_logits_and_states(pipeline, tmp_path, monkeypatch):
    target, given = pipeline.target, {"answers": ["An answer"] * 10, "layers": (0,)}
    with training_corpus(pipeline, PROMPTS, tmp_path, **SIZES, **given) as corpus:
        answer, (tokens, start) = corpus.answers([3]), corpus.text(3)
        monkeypatch.setattr("mcsd_jax.lab.corpus.stored.teacher_force", None)
        [first], hidden = unpacked(jnp.asarray(corpus.states([3], len(tokens))[0, :-1]), 1)
    expected = np.asarray(mcsd.logits(target, tokens[None]))[0, :-1]
    assert tokens[:start].tolist() == pipeline.encode(PROMPTS[3]) and tokens[-1] in pipeline.eos_ids
    np.testing.assert_allclose(answer.logits(target)[0], expected[start - 1 :], atol=0.01)
    np.testing.assert_allclose(target.logits(hidden[None])[0], expected, atol=0.1)
    np.testing.assert_allclose(first, target.embed(tokens[None, :-1])[0], rtol=0.01)


@pytest.mark.parametrize(
    ("name", "change"),
    [("config.json", {"rms_norm_eps": 0.1}), ("generation_config.json", {"eos_token_id": 5})],
)
def test_answers_of_an_edited_checkpoint_are_refused(pipeline, folders, tmp_path, name, change):
    texts(pipeline, tmp_path / "work", batch_size=8)
    other = mcsd.Pipeline.from_pretrained(
        edited(folders[0], tmp_path / "target", name, **change), dtype="float32"
    )
    with pytest.raises(mcsd.InputError, match=r"differs in (target identity|end_tokens)"):
        texts(other, tmp_path / "work", batch_size=8)


def test_edited_draft_is_distilled_anew(pipeline, folders, tmp_path):
    def weights(draft):
        both = mcsd.Pipeline(pipeline.target, draft, pipeline.tokenizer)
        return np.asarray(
            mcsd.distill(both, PROMPTS, tmp_path / "out", **SIZES).draft.weights["output.weight"]
        )

    other = mcsd.load_model(
        edited(folders[1], tmp_path / "draft", "config.json", rms_norm_eps=0.1), dtype="float32"
    )
    assert not np.array_equal(weights(pipeline.draft), weights(other))


def test_processor_is_known_by_its_code_and_its_arrays():
    def closing_over(array):
        return lambda logits, prefix: logits + array

    def add(array, logits, prefix):
        return logits + array

    def identities():
        zeros, last = np.zeros(4096, np.float32), np.arange(4096, dtype=np.float32) // 4095
        processors = [closing_over(zeros), closing_over(last), jax.jit(closing_over(last + 1))]
        processors += [
            jax.jit(closing_over(last * 2 + 1)),
            *(jax.tree_util.Partial(add, a) for a in (zeros, last)),
        ]
        processors += [lambda logits, prefix: 2 * logits, lambda logits, prefix: 3 * logits]
        return [processor_identity(mcsd.Sampling(processor=each), 4096) for each in processors]

    assert len(set(identities())) == 8 and identities() == identities()


def test_answers_follow_the_jobs_bias_and_processor_and_another_processor_is_refused(
    pipeline, tmp_path
):
    def tokens(favourite):
        settings = {
            "processor": lambda logits, prefix: logits.at[favourite].add(99.0),
            "logit_bias": {7: -np.inf},
        }
        job = pipeline.prepare(
            PROMPTS[:2], max_new_tokens=4, seed=0, temperature=1, tree="none", **settings
        )
        with answers_to(pipeline, job, tmp_path, progress=False) as corpus:
            return {
                token
                for text in map(corpus.text, range(2))
                for token in text.tokens[text.start :].tolist()
            }

    assert tokens(jnp.array([7, 9])) == tokens(jnp.array([7, 9])) == {9}
    with pytest.raises(mcsd.InputError, match="differs in processor"):
        tokens(jnp.array([7, 8]))


def test_first_format_is_converted_whole_even_if_the_conversion_is_killed(tmp_path, monkeypatch):
    work = shutil.copytree(FIRST_RELEASE / "head-work", tmp_path / "work")
    old = dict(np.load(work / "answers" / "000000.npz"))
    pipeline, written, write = (
        mcsd.Pipeline.from_pretrained(FIRST_RELEASE / "target"),
        [],
        files.write_arrays,
    )
    settings, prompts = SIZES | {"max_new_tokens": 4}, ["ab", "cd", "ef"]

    def killed_at_the_third(*arguments):
        written.append(None)
        if len(written) == 3:
            raise KeyboardInterrupt
        write(*arguments)

    with pytest.raises(mcsd.InputError, match="differs in seed"):
        texts(pipeline, work, prompts, **settings | {"seed": 1})
    assert json.loads((work / "answers" / "answers.json").read_text())["version"] == 1
    monkeypatch.setattr(files, "write_arrays", killed_at_the_third)
    monkeypatch.setattr("mcsd_jax.pipeline.job.Job.answers", None)
    monkeypatch.setattr("mcsd_jax.lab.corpus.stored.teacher_force", None)
    with pytest.raises(KeyboardInterrupt):
        texts(pipeline, work, prompts, **settings)
    with training_corpus(pipeline, prompts, work, **settings) as corpus:
        answers = corpus.answers(old["indices"].tolist(), old["sequences"].shape[1])
    for name, theirs in old.items():
        np.testing.assert_array_equal(
            getattr(answers, name)[tuple(map(slice, theirs.shape))], theirs
        )


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 3}, "upgrade mcsd-jax"), ({"settings": 1}, "is damaged")]
)
def test_newer_or_damaged_corpus_is_refused(pipeline, tmp_path, change, message):
    record = Corpus.open(tmp_path, pipeline.target, {}, 1, None).record
    (tmp_path / files.RECORD).write_text(json.dumps(record | change))
    with pytest.raises(mcsd.InputError, match=message):
        Corpus.open(tmp_path, pipeline.target, {}, 1, None)
