# The settings of the small space, plus optimism and discounting. The `tuning_space` and the
# `extended_tuning_space` of every ranker in the scenario are added to this file.
ensemble.kind: {choice: [fixed, learned]}
ensemble.weights: simplex
ensemble.optimism: {uniform: [0, 1.5]}
reward.half_life_days: {log_uniform: [7, 365]}
