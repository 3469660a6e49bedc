# KuaiRec's small matrix (Gao et al., 2022), prepared as in section 6.2 of HyperBandit+.
timezone: Asia/Shanghai
files:
  max_rejected: 0.1  # About 4% of its rows have no time.
columns:
  item_id: video_id
  reward: watch_ratio
  context: []
reward:
  threshold: 2.0
items:
  path: item_categories.csv
  id: video_id
  arm: feat
replay:
  negatives: other-periods
  resample_week: 2020-08-10
  resample_weeks: 16
augment:
  subject: kinds of short video
