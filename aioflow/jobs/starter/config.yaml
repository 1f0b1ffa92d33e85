name: line-fit
entry: job.py:main # relative to this file
args: # keyword arguments of main; try --set args.steps=500
  samples: 10000
  steps: 200
  lr: 1e-1
device: auto
timeout: 10m
