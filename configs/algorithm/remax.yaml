# ReMax: the baseline is the reward of the prompt's greedy response.
advantage: remax
whiten: false
