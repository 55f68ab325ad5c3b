# The five pages that were served most often.
input: access.log
map: hits:by_url
reduce: sum
order_by: [1 desc, 0]
limit: 5
