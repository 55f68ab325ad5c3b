# TPC-H query 13: how many customers placed no order, one order, two, and so on.
steps:
  - name: orders per customer
    join:
      left: {path: data/customer.csv, key: c_custkey}
      right: {path: data/orders.csv, key: o_custkey, where: q13:ordinary}
      how: left
      select: [c_custkey, o_orderkey]
    map: q13:orders
    reduce: sum
  - name: customers per count
    map: q13:customers
    reduce: sum
    order_by: [1 desc, 0 desc]
