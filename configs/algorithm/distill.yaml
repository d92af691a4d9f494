# @package _global_
# On-policy distillation: the teacher grades each sampled token. A reward, if one is set, adds GRPO's advantage.
algorithm:
  advantage: grpo
  whiten: false
  kl_coef: 0.0
  kl_in: loss  # these two act once kl_coef is raised
  kl_estimator: k3
teacher:
  path: ???
