# Decodes, crops, normalises and batches a folder of pictures, and measures their colours and
# sharpness. For a folder of your own:
#   aioflow run configs/images.yaml --set args.folder=photos
#
# Subfolders are searched; hidden files and folders, and files that are not pictures, are skipped.
# Pictures become RGB on white, with EXIF rotation and colour profiles applied.
#
# Returns images, batches, stray_files, corrupt (their paths), crops_per_second, the sharpest and
# blurriest picture, and the mean and std of red, green and blue from 0 to 1, for normalising.
name: images
entry: jobs/images.py:main
args:
  folder: null # relative to the working folder; null for the photographs that scikit-learn ships
  size: 224 # the side of a crop, in pixels
  random_crops: null # of each picture; 0 for its centre; null is 0, or 128 with no folder
  skip_corrupt: true # name each unreadable picture on stderr; false stops at the first
  batch_size: 32
  workers: null # null for one a core
  processes: false
  seed: 0
device: auto
