import mcsd_jax as mcsd

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")

tasks = ["Explain {} to a child.", "List three facts about {}.", "Write a short poem about {}."]
topics = ["rain", "the moon", "bread", "electricity", "cats", "prime numbers", "the sea", "trains"]
prompts = [task.format(topic) for topic in topics for task in tasks]
trained = mcsd.train_head(pipe, prompts, "head", max_new_tokens=48)

for mode, predictors in trained.report["held_out"].items():
    for name, scores in predictors.items():
        print(f"{mode:8} {name:20} loss {scores['loss']:.3f}, calibration error {scores['calibration_error']:.3f}")
pipe = mcsd.Pipeline(pipe.target, pipe.draft, head="head")
for threshold in (1.0, 0.8, 0.5):
    answer = pipe.generate("Explain snow to a child.", max_new_tokens=48, tree="chain:7", stop_threshold=threshold)
    calls = answer.stats.draft_calls / answer.stats.rounds
    print(f"threshold {threshold}: {answer.tokens_per_call:.2f} tokens and {calls:.1f} draft calls a round")
