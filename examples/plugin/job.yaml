# Uses the partitioner without installing it, as its module is beside this file.
#   minimr run examples/plugin/job.yaml
input: ../texts/*.txt
map: letters:letters
reduce: sum
reducers: 4
partitioner: {name: "heavy_first:HeavyFirst", keys: 2}
