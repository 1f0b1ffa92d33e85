# Turns each line of a text file into a vector, with a pretrained transformer (a 90 MB download):
#   aioflow run configs/embed.yaml --set args.text=questions.txt
name: embed
entry: jobs/embed.py:main
args:
  text: null # relative to the working folder; null for a few sample sentences
  output: out/embeddings.npy # a row for each line, in the file's order
  model: sentence-transformers/all-MiniLM-L6-v2 # a name on the Hugging Face Hub, or a folder
  batch_size: 32
device: auto
