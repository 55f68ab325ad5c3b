# TPC-H query 1: totals and means of the shipped items, by return flag and status.
steps:
  - name: totals
    input:
      path: data/lineitem.csv
      types: {l_quantity: decimal, l_extendedprice: decimal, l_discount: decimal, l_tax: decimal, l_shipdate: date}
      where: q1:shipped
    map: q1:amounts
    reduce: sum
  - name: summary
    map: q1:summary
    order_by: [l_returnflag, l_linestatus]
