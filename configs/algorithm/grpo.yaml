# GRPO: rewards standardised within each prompt's group, and the KL as a term of the loss.
advantage: grpo
whiten: false
kl_coef: 0.04
kl_in: loss
kl_estimator: k3
