# Every order with its customer's name. An order whose customer is unknown is kept.
join:
  left: {path: orders.csv, key: customer, types: {order: int, total: decimal}}
  right: {path: customers.csv, key: id}
  how: left
  select: [order, name, city, total]
order_by: [total desc, order]
