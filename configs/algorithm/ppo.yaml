# PPO: a critic, GAE, whitened advantages and a KL penalty in the reward. These are the keys' defaults.
advantage: gae
whiten: true
kl_coef: 0.02
kl_in: reward
kl_estimator: k1
