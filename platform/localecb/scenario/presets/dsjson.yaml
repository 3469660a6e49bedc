# Vowpal Wabbit's decision-service logs. Their costs, negated, can be any number.
reward:
  range: [-1, 1]
