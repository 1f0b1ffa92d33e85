"""The parts of the chat server, from the model (`llama`) up to its HTTP routes (`app`)."""
