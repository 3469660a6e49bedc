# KuaiRand impressions (Gao et al., 2022), with each video's first tag as its arm.
timezone: Asia/Shanghai
columns:
  item_id: video_id
  timestamp: time_ms
  reward: is_click
  interface: tab
  context: []
items:
  path: videos.csv.gz
  id: video_id
  arm: tag
replay:
  history_days: 1
