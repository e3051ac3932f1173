"""The files in a checkpoint's folder: what each is for, and whether all were written whole."""
