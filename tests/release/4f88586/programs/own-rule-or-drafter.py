import jax.numpy as jnp

import mcsd_jax as mcsd


def first_child(proposal, p, coins):
    node, owed, odds, going = jnp.int32(0), p[0], jnp.zeros(len(p)), True
    for _ in proposal.level_bounds:  # once for each level
        children = (proposal.parents == node) & proposal.live
        child, tried = children.argmax(), going & children.any()
        token, was_drawn = proposal.tokens[child], proposal.kinds[child] == mcsd.Kind.SAMPLED
        q = jnp.where(was_drawn, proposal.q[node], jnp.arange(p.shape[1]) == token)  # a top pick was certain
        chance = jnp.where(tried, jnp.minimum(p[node, token] / q[token], 1), 0)
        odds, going = odds.at[child].add(chance), coins[child] < chance
        owed = jnp.where(going, p[child], jnp.where(tried, mcsd.residual(p[node], q), owed))
        node = jnp.where(going, child, node)
    return mcsd.Verdict(node, owed, odds)


rule = mcsd.Verifier(mcsd.Drawing.WITHOUT_REPLACEMENT, first_child)

mcsd.check_verifier(rule)

import dataclasses

import jax
import jax.numpy as jnp

import mcsd_jax as mcsd


@jax.tree_util.register_static  # with arrays of its own, use register_dataclass
@dataclasses.dataclass(frozen=True)
class EarlyExit(mcsd.Drafter):
    layer: int  # how many of the target's layers to run
    depth: int = 3

    @property
    def size(self):
        return self.depth + 1

    def propose(self, state, context):
        target, tokens, qs = context.target, context.root, []
        kinds = jnp.full_like(tokens, mcsd.Kind.FIXED)
        for step in range(self.depth):
            positions = context.text.length[:, None] - 1 + jnp.arange(step + 1)
            mask = jnp.tri(step + 1, dtype=bool)[None]
            # Nothing reads the later layers, so the compiler leaves them out.
            [early] = mcsd.feed(target, tokens, positions, mask, context.cache, layers=[self.layer]).states
            q = context.distribution(target.logits(target.final_norm(early[:, -1:])))
            drawn = context.draw(q, step)
            tokens = jnp.concatenate([tokens, drawn.tokens[:, 0]], axis=1)
            kinds = jnp.concatenate([kinds, drawn.kinds[:, 0]], axis=1)
            qs.append(drawn.q)
        tree = mcsd.Tree.chain(self.depth)
        return mcsd.Proposal.of(tree, tokens, kinds, jnp.concatenate(qs, axis=1), draft_calls=self.depth), None

pipe = mcsd.Pipeline.from_pretrained("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct")
drafter = EarlyExit(layer=len(pipe.target.blocks) // 2, depth=2)
mcsd.check_drafter(drafter, pipe.target)

answer = mcsd.Pipeline(pipe.target, drafter).generate("Why is the sky blue?", verifier=rule, max_new_tokens=16)
print(answer.plan)  # drafter EarlyExit, first_child

systems = {"my rule": {"tree": "2x2", "verifier": rule}, "my drafter": {"draft": drafter}, "paper": {"tree": "2x2"}}
report = mcsd.compare(pipe, ["Name a colour.", "Name a fruit."], systems, temperature=1, max_new_tokens=16)
print(report)  # a table; report.to_dict() is for JSON
report.plot("comparison.png")
