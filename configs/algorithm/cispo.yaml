# CISPO: the ratio is a bounded weight, here between 0 and 5, so every token keeps its gradient.
advantage: grpo
whiten: false
loss: cispo
clip_low: 1.0
clip_high: 4.0
kl_coef: 0.0
kl_in: loss  # these two act once kl_coef is raised
kl_estimator: k3
