# Trains a classifier on the UCI handwritten digits, or on a table of your own:
#   aioflow run configs/digits.yaml --set args.data=flowers.csv --set args.label=species
name: digits
entry: jobs/digits.py:main
args:
  data: null # a CSV file, relative to the working folder; null for the digits
  label: null # the column to predict, by name or number
  hidden: 128
  epochs: 20
  batch_size: 64
  lr: 5e-3
  test_fraction: 0.2
  seed: 0
device: auto
timeout: 10m
