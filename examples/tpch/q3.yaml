# TPC-H query 3: the ten most valuable orders of one market segment that had not shipped by a given day.
steps:
  - name: orders
    join:
      left:
        path: data/orders.csv
        key: o_custkey
        types: {o_orderkey: int, o_orderdate: date, o_shippriority: int}
        where: q3:ordered_before
      right: {path: data/customer.csv, key: c_custkey, where: q3:in_segment}
      how: semi
      select: [o_orderkey, o_orderdate, o_shippriority]
  - name: revenue
    join:
      left: {path: step:orders, key: o_orderkey}
      right:
        path: data/lineitem.csv
        key: l_orderkey
        types: {l_orderkey: int, l_extendedprice: decimal, l_discount: decimal, l_shipdate: date}
        where: q3:shipped_after
      select: [o_orderkey, o_orderdate, o_shippriority, l_extendedprice, l_discount]
    map: q3:revenue
    reduce: sum
  - name: top
    map: q3:row
    order_by: [revenue desc, o_orderdate]
    limit: 10
