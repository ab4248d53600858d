"""Made-up groups, and GRPO on them with nothing but `transformers` and autograd."""

import random

import torch

from plait import models, rollout, tree
from tests import tiny


def groups(seed, count=3, n=3, temperature=0.7, longest=80):
    """Random tokens and lengths. Their log-probabilities are made up too, so that ratios get clipped."""
    rng, sampling = random.Random(seed), rollout.Sampling(longest, temperature)

    def ids():
        return [rng.randrange(tiny.VOCABULARY) for _ in range(rng.choice([1, 2, rng.randint(3, longest)]))]

    def completion(ids):
        return rollout.Completion(ids, [rng.uniform(-8, -5) for _ in ids], "length", 1)

    return [rollout.Group(tuple(ids()), [completion(ids()) for _ in range(n)], sampling) for _ in range(count)]


def rewards(groups, seed=0):
    rng = random.Random(seed)
    return [[rng.random() for _ in group.completions] for group in groups]


def logprobs(hf, group, completion):
    ids = torch.tensor([*group.prompt, *completion.ids], device=hf.device)
    logits = hf(ids[None]).logits[0, len(group.prompt) - 1 : -1] / group.sampling.temperature
    return logits.log_softmax(-1).gather(1, ids[len(group.prompt) :, None])[:, 0]


def backward(hf, groups, rewards, kind="dapo", beta=0.0, reference=None):
    """The loss; and its gradient, by the checkpoint's tensor names."""
    losses = []
    for group, row in zip(groups, map(torch.tensor, rewards), strict=True):
        for completion, advantage in zip(group.completions, (row - row.mean()) / (row.std() + 1e-4), strict=True):
            ours = logprobs(hf, group, completion)
            ratio = (ours - torch.tensor(completion.logprobs, device=hf.device)).exp()
            loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            if beta:
                d = logprobs(reference, group, completion).detach() - ours
                loss = loss + beta * ratio * (d.exp() - d - 1)
            losses.append(loss)
    loss = torch.cat(losses).mean() if kind == "dapo" else torch.stack([each.mean() for each in losses]).mean()
    names, params = zip(*hf.named_parameters(), strict=True)
    return loss.detach(), dict(zip(names, torch.autograd.grad(loss, params), strict=True))


def by_name(model, params):
    return {
        spec.name: x for spec, x in zip(tree.flatten(models.specs(model.config))[0], tree.tensors(params), strict=True)
    }


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    """Tensor by tensor, relative to each one's size; the floor is for a key bias, whose gradient nearly cancels."""
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * max(grad.norm() for grad in theirs.values())
    for name, grad in theirs.items():
        assert (ours[name] - grad).norm() <= tolerance * max(grad.norm(), floor), name
