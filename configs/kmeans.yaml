# Reduces a photograph to 16 colours. For a picture of your own:
#   aioflow run configs/kmeans.yaml --set args.image=holiday.jpg
#
# It reads any picture that Pillow does (of an animation, the first frame), applies EXIF rotation
# and colour profiles, and keeps transparency. The palette is fitted to at most 50,000 pixels.
#
# Returns output, width, height, colours, palette and rms_error (per channel, from 0 to 255, over
# those pixels).
name: kmeans
entry: jobs/kmeans.py:main
args:
  image: null # relative to the working folder; null for a photograph that scikit-learn ships
  # .png, .tiff or .webp; if opaque, also .gif or .bmp. JPEG would add colours. An existing file is
  # replaced, unless it is the input.
  output: out/kmeans.png
  colours: 16 # from 1 to 256
  iterations: 30
  seed: 0
device: auto
timeout: 10m
