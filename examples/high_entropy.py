"""PPO's clipped loss on only the tokens of each response at which the policy was least sure.

rlhf train ... algorithm.loss=examples/high_entropy.py:loss user.share=0.2
"""

import torch


def loss(logprobs, old_logprobs, batch, settings, entropy, user, log):
    # Within each response, since a threshold over the micro-batch would depend on the layout.
    share, chosen = user.get("share", 0.2), []
    for own, mask in zip(batch.split(entropy.detach()), batch.split(batch["mask"]), strict=True):
        chosen.append(own >= own.where(mask, torch.nan).nanquantile(1 - share))
    chosen = torch.cat(chosen)
    log("high_entropy/share", chosen)

    ratio, advantages = (logprobs - old_logprobs).exp(), batch["advantages"]
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    return -torch.minimum(ratio * advantages, clipped * advantages) * chosen
