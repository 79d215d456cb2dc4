import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
answers = pipe.generate(["Name a colour.", "Name a fruit."], max_new_tokens=32, temperature=[0, 0.7], stop=["\n\n"])

stream = pipe.stream([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=32)
for piece in stream:
    print(piece, end="")
print(stream.answer.finish_reason, stream.answer.stats)

four = pipe.generate("Name a river.", max_new_tokens=16, temperature=1, samples=4)

manual = "Answer in one word. " * 20
first, second = pipe.generate([manual + "Name a colour.", manual + "Name a fruit."], max_new_tokens=8, batch_size=2)
print(second.cached_tokens)  # of its prompt, which were not prefilled again

requests = [
    mcsd.Request("Name a colour.", temperature=0.7, seed=1),
    mcsd.Request("Count to 9.", stop=["5"], top_logprobs=3),
]
answers = pipe.generate(requests, max_new_tokens=16)  # the call's settings fill in what a request leaves out

engine = mcsd.Engine(pipe, slots=2)
first, second = (engine.add(request) for request in requests)
engine.cancel(second)  # its last update holds what there was, with the reason STOP
while engine.busy:
    for update in engine.step():
        print(update.id, update.text, update.answer and update.answer.finish_reason)

question = [{"role": "user", "content": "Give the sky's colour as JSON."}]
begun = [*question, {"role": "assistant", "content": '{"colour": "'}]
pipe.generate(begun, continue_final_message=True, max_new_tokens=8)
pipe.generate(question, chat_template_kwargs={"enable_thinking": False}, max_new_tokens=8)

answer = pipe.generate([1, 45, 74], logit_bias={13: -5.0}, min_new_tokens=4, top_logprobs=5, skip_special_tokens=False)
print(answer.top_logprobs[0])  # the 5 likeliest ids in the first token's place, with their log-probabilities

for score in pipe.score("The capital of France is", [" Paris", " Lyon"]):
    print(score.total, score.greedy, score.tokens, score.logprobs)

import jax


@jax.jit
def rollout(target, draft, tokens, lengths, key, temperature):
    sampling = mcsd.Sampling(temperature=temperature, top_p=0.9)
    return mcsd.generate(target, draft, tokens, lengths=lengths, key=key, max_new_tokens=16, sampling=sampling)

import jax.numpy as jnp


def no_immediate_repeat(logits, prefix):
    return logits.at[prefix.tokens[prefix.length - 1]].set(-jnp.inf)


pipe.generate("Say ha ha ha.", max_new_tokens=16, processor=no_immediate_repeat)

import numpy as np


def grammar(table, start, logits, prefix):
    def step(place, state):
        return table[state, prefix.tokens[place]]

    state = jax.lax.fori_loop(prefix.prompt_length, prefix.length, step, start)
    return jnp.where(table[state] >= 0, logits, -jnp.inf)


digits = pipe.tokenizer.convert_tokens_to_ids(list("0123456789"))
table = np.full((4, pipe.target.vocab_size), -1, np.int32)  # a state is the number of digits still to come
table[1:, digits] = [[0], [1], [2]]
table[0, pipe.eos_ids[0]] = 0
processors = [jax.tree_util.Partial(grammar, table, np.int32(count)) for count in (3, 1)]
answers = pipe.generate(["Days in a year?", "Legs of a dog?"], processor=processors)
assert [len(answer.text) for answer in answers] == [3, 1]
