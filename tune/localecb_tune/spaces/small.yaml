# The ensemble's kind and weights. The `tuning_space` of every ranker in the scenario is added to
# this file: for the built-in rankers, the papers' rank τ and training interval T_n.
ensemble.kind: {choice: [fixed, learned]}
ensemble.weights: simplex
