# How often each word occurs, the most frequent first.
input: ../texts/*.txt
map: counting:words
reduce: sum
order_by: [1 desc, 0]
