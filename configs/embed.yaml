# Turns each line of a text file into a vector, with a pretrained transformer (a 90 MB download):
#   aioflow run configs/embed.yaml --set args.text=questions.txt
#
# Returns output, lines, dimensions, blank_lines and truncated_lines.
name: embed
entry: jobs/embed.py:main
args:
  text: null # relative to the working folder; null for a few sample sentences
  output: out/embeddings.npy # a row for each line; replaces an old file only when complete
  model: sentence-transformers/all-MiniLM-L6-v2 # a name on the Hugging Face Hub, or a folder
  batch_size: 32 # changes speed and memory, and the vectors only by rounding
  encoding: utf-8 # of a file with no byte-order mark
device: auto
