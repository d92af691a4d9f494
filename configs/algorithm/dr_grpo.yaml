# Dr. GRPO: GRPO that divides neither by the group's deviation nor by the responses' lengths.
advantage: dr_grpo
whiten: false
average: constant
kl_coef: 0.0
kl_in: loss  # these two act once kl_coef is raised
kl_estimator: k3
