# LocalECB's menu recommendation (section 5.1).
name: menu
semi_ts:
  segment_by: [area, time, familiar]
  window_days: 28
full_linucb:
  context: [area, time, familiar]
