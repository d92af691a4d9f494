# DAPO: GRPO with a higher upper clip and dynamic sampling.
advantage: grpo
whiten: false
clip_high: 0.28
resample: 3
kl_coef: 0.0
kl_in: loss  # these two act once kl_coef is raised
kl_estimator: k3
