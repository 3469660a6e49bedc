# Foursquare check-ins (Yang et al., 2015), with venue categories as arms.
# To rank the venues themselves: --set columns.item_id=venueId
files:
  encoding: latin-1
  header:
    [userId, venueId, venueCategoryId, venueCategory, latitude, longitude, timezoneOffset, utcTimestamp]
columns:
  user_id: userId
  item_id: venueCategoryId
  timestamp: utcTimestamp
  utc_offset: timezoneOffset
  # The coordinates are the venue's, so as context they would give the answer away.
  context: []
  item_attributes: [venueCategory]
rules:
  category: venueCategory
