# The Open Bandit Dataset (Saito et al., 2020). It has true propensities and no user ids.
timezone: Asia/Tokyo
columns:
  user_id: null
  reward: click
  propensity: propensity_score
  context: [user_feature_0, user_feature_1, user_feature_2, user_feature_3]
semi_ts:
  segment_by: [user_feature_0]
