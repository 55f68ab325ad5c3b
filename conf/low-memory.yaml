# For a small container or virtual machine: slower, since more data passes through the disk.
#   minimr run job.yaml --config conf/low-memory.yaml

# Every worker has a budget of its own, so fewer workers need less memory.
workers: 1

# What your functions hold themselves, such as a model, comes on top.
memory: 128MB

# A record is held whole, so refuse a huge one rather than read it.
max_record_size: 8MB

# /tmp is often kept in memory. /var/tmp is on a disk.
scratch: /var/tmp
