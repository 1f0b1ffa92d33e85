# Trains a classifier on the UCI handwritten digits, or on a table of your own:
#   aioflow run configs/digits.yaml --set args.data=flowers.csv --set args.label=species
#
# The table has numeric features and one label in each row, with or without a header. It may be
# UTF-8, UTF-16, UTF-32 or Windows-1252, split by commas, semicolons, tabs, bars or spaces. Titles,
# notes, blank rows, decimal commas and thousands separators are understood. Labels are compared
# without regard to case or a final full stop. A missing or malformed value stops the job with its
# line and column.
#
# Returns accuracy (on held-out rows), the last epoch's loss, train_rows, test_rows, features and
# classes. With --ranks N, each rank takes a share of every batch, and the result is the same.
name: digits
entry: jobs/digits.py:main
args:
  data: null # a CSV file, relative to the working folder; null for the digits
  # The column to predict, by name or by number from 1. By default one named label, target, class,
  # digit, species or y; else the one column of text; else the last.
  label: null
  ignore: [] # columns to leave out, besides empty ones, other text and a leading id or index
  decimal: null # "." or ","; needed only if the numbers do not tell, as when all look like 1,234
  hidden: 128
  epochs: 20
  batch_size: 64
  lr: 5e-3
  test_fraction: 0.2
  seed: 0
device: auto
timeout: 10m
