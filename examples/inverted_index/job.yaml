# For each word, the files that hold it.
input: ../texts
map: index:postings
combine: index:union
reduce: index:entry
sort: true
