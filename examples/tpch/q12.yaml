# TPC-H query 12: for two ways of shipping, the late items of urgent orders and of the others.
join:
  left: {path: data/orders.csv, key: o_orderkey}
  right:
    path: data/lineitem.csv
    key: l_orderkey
    types: {l_shipdate: date, l_commitdate: date, l_receiptdate: date}
    where: q12:late_in_transit
  select: [l_shipmode, o_orderpriority]
map: q12:urgency
reduce: sum
sort: true
