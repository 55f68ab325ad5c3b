# Each client's visits. A visit ends after half an hour without a request.
input: access.log
map: hits:by_client
sort_values: true
reduce: hits:visits
order_by: [start, client]
