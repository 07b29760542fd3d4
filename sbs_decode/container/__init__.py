"""`Samples` as a container: selecting, joining, moving, showing and storing it."""
