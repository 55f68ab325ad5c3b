# Leaves room for other programs while a job runs.
#   minimr run job.yaml --config conf/laptop.yaml

# The default is one worker for every usable core.
workers: 2

# For each worker. Data beyond it goes to the scratch folder.
memory: 512MB
