# @package _global_
# DAPO: GRPO with a higher upper clip, dynamic sampling and a soft penalty for overlong responses.
algorithm:
  advantage: grpo
  whiten: false
  clip_high: 0.28
  resample: 3
  kl_coef: 0.0
  kl_in: loss  # these two act once kl_coef is raised
  kl_estimator: k3
reward:
  length_penalty: 1.0
