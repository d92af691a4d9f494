# RLOO: each response's baseline is the mean reward of the others in its group.
advantage: rloo
whiten: false
