# REINFORCE++: PPO without the critic. Whitening over the step supplies the baseline.
advantage: reinforce
whiten: true
