"""Slow and plain statements of what is right, which share no code with the package."""

import numpy as np
import scipy.special
import scipy.stats


def distribution(logits, *, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """What `transformers` samples from, by sorting."""
    logits = np.asarray(logits, np.float64)
    if temperature == 0:
        return np.eye(len(logits))[logits.argmax()]
    p = scipy.special.softmax(logits / temperature)
    order = np.argsort(-p)
    if top_k:
        p[order[top_k:]] = 0
    p /= p.sum()
    p[order[1:][np.cumsum(p[order])[:-1] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def penalised(
    logits, prompt, answer, *, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
):
    logits = np.array(logits, np.float64)
    for token in {*prompt, *answer}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token in set(answer):
        logits[token] -= presence_penalty + frequency_penalty * list(answer).count(token)
    return logits


def fit(counts, probabilities):
    """The chi-square p-value, with rare outcomes pooled. An impossible outcome gives 0."""
    counts, expected = (
        np.ravel(counts),
        np.ravel(probabilities) / np.sum(probabilities) * np.sum(counts),
    )
    if counts[expected == 0].any():
        return 0.0
    common, rare = expected >= 5, (expected < 5) & (expected > 0)
    cells = [
        np.append(each[common], each[rare].sum()) if rare.any() else each[common]
        for each in (counts, expected)
    ]
    return scipy.stats.chisquare(*cells).pvalue if len(cells[0]) > 1 else 1.0
