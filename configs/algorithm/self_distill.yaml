# @package _global_
# Self-distillation: the policy teaches itself, from a prompt that holds more than its own, such as the answer.
algorithm:
  advantage: grpo
  whiten: false
  kl_coef: 0.0
  kl_in: loss  # these two act once kl_coef is raised
  kl_estimator: k3
  teacher_top_k: 32
teacher:
  prompt_template: ???
