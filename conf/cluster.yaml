# Runs the tasks on a Dask cluster; docs/cluster.md says how to start one.
#   minimr run job.yaml --config conf/cluster.yaml

# The scheduler's address. --cluster overrides it.
cluster: tcp://127.0.0.1:8786

# For each worker. Keep it under the Dask worker's own memory limit.
memory: 2GB

# Machines come and go, so allow more than the default of 3.
retries: 5

# Seconds after which an attempt counts as hung, and is tried again.
timeout: 3600
