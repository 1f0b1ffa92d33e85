# Decodes, crops, normalises and batches a folder of pictures, and measures their colours and
# sharpness. For a folder of your own:
#   aioflow run configs/images.yaml --set args.folder=photos
name: images
entry: jobs/images.py:main
args:
  folder: null # relative to the working folder; null for the photographs that scikit-learn ships
  size: 224
  random_crops: null # of each picture; 0 for its centre; null is 0, or 128 with no folder
  skip_corrupt: true # false stops at the first
  batch_size: 32
  workers: null # null for one a core
  processes: false
  seed: 0
device: auto
