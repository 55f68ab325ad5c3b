# TPC-H query 4: one quarter's orders with at least one late item, counted by priority.
join:
  left:
    path: data/orders.csv
    key: o_orderkey
    types: {o_orderdate: date}
    where: q4:in_quarter
  right:
    path: data/lineitem.csv
    key: l_orderkey
    types: {l_commitdate: date, l_receiptdate: date}
    where: q4:late
  how: semi
  select: [o_orderpriority]
map: q4:priority
reduce: sum
sort: true
