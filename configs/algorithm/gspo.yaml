# GSPO: one ratio for each response. As a geometric mean it stays close to 1, hence the narrow clip.
advantage: grpo
whiten: false
loss: gspo
average: sequence
clip_low: 0.0003
clip_high: 0.0004
kl_coef: 0.0
kl_in: loss  # these two act once kl_coef is raised
kl_estimator: k3
