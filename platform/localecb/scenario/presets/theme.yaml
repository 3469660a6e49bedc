# LocalECB's theme recommendation (section 5.2).
name: theme
semi_ts:
  segment_by: [area, familiar, age, gender]
  window_days: 28
full_linucb:
  context: [area, familiar, age, gender]
