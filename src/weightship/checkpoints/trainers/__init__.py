"""What is particular to each trainer's saves, as its source defines them. One module each."""
