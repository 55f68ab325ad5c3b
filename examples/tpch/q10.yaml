# TPC-H query 10: the twenty customers whose returns cost the most revenue in one quarter.
steps:
  - name: losses
    join:
      left:
        path: data/orders.csv
        key: o_orderkey
        types: {o_custkey: int, o_orderdate: date}
        where: q10:in_quarter
      right:
        path: data/lineitem.csv
        key: l_orderkey
        types: {l_extendedprice: decimal, l_discount: decimal}
        where: q10:returned
      select: [o_custkey, l_extendedprice, l_discount]
    map: q10:loss
    reduce: sum
  - name: top
    map: q10:row
    order_by: [revenue desc, c_custkey]
    limit: 20
  - name: customers
    join:
      left: {path: step:top, key: c_custkey}
      right: {path: data/customer.csv, key: c_custkey, types: {c_custkey: int, c_acctbal: decimal}}
  - name: nations
    join:
      left: {path: step:customers, key: c_nationkey}
      right: {path: data/nation.csv, key: n_nationkey}
      select: [c_custkey, c_name, revenue, c_acctbal, n_name, c_address, c_phone, c_comment]
    order_by: [revenue desc, c_custkey]
