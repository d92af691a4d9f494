# @package _global_
# Score centering: a policy gradient without the drift towards the sampler, for FP8 and stale samples.
algorithm:
  advantage: dr_grpo
  whiten: false
  loss: score_centering
  kl_coef: 0.0
  kl_in: loss  # these two act once kl_coef is raised
  kl_estimator: k3
rollout:
  top_logprobs: 32
